//! Who holds each page of the cache, and which pages hold prefixes that may be wanted again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use super::PAGE_SIZE;

pub(crate) type Page = u32;

/// Names the tokens from the start of a sequence to the end of one page. No name is given twice, so a lookup
/// is exact, and no hash can collide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Prefix(u64);

type Key = (Prefix, [u32; PAGE_SIZE]);

#[derive(Default)]
struct Entry {
    holders: usize,
    /// What the page holds, if it is in the index.
    contents: Option<Box<(Key, Prefix)>>,
    released_at: u64,
}

#[derive(Default)]
pub(super) struct PagePool {
    entries: Vec<Entry>,
    /// The lowest comes first, since the CPU commits memory as it is touched.
    empty: BinaryHeap<Reverse<Page>>,
    /// Pages with contents and no holder, by the time of their release.
    idle: BTreeMap<u64, Page>,
    index: HashMap<Key, (Page, Prefix)>,
    clock: u64,
}

impl PagePool {
    pub fn grow(&mut self, total: usize) {
        self.empty.extend((self.total()..total).map(|page| Reverse(page as Page)));
        self.entries.resize_with(total, Entry::default);
    }

    pub fn total(&self) -> usize {
        self.entries.len()
    }

    /// The pages that nobody holds.
    pub fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    pub fn holders(&self, page: Page) -> usize {
        self.entries[page as usize].holders
    }

    /// An empty page, or else the one that has been idle longest.
    pub fn allocate(&mut self) -> Option<Page> {
        let page = self.empty.pop().map(|Reverse(page)| page).or_else(|| Some(self.idle.pop_first()?.1))?;
        let entry = &mut self.entries[page as usize];
        if let Some(contents) = entry.contents.take() {
            self.index.remove(&contents.0);
        }
        entry.holders = 1;
        Some(page)
    }

    /// Adds a holder to a page that [`PagePool::find`] gave.
    pub fn hold(&mut self, page: Page) {
        let entry = &mut self.entries[page as usize];
        if entry.holders == 0 {
            self.idle.remove(&entry.released_at);
        }
        entry.holders += 1;
    }

    pub fn release(&mut self, page: Page) {
        let entry = &mut self.entries[page as usize];
        entry.holders -= 1;
        match (entry.holders, &entry.contents) {
            (0, None) => self.empty.push(Reverse(page)),
            (0, Some(_)) => {
                self.clock += 1;
                entry.released_at = self.clock;
                self.idle.insert(self.clock, page);
            }
            _ => {}
        }
    }

    /// The page that holds `tokens` after `before`.
    pub fn find(&self, before: Prefix, tokens: &[u32; PAGE_SIZE]) -> Option<(Page, Prefix)> {
        self.index.get(&(before, *tokens)).copied()
    }

    /// Whether a page that was found still holds what it did.
    pub fn still_holds(&self, page: Page, prefix: Prefix) -> bool {
        self.entries[page as usize].contents.as_ref().is_some_and(|contents| contents.1 == prefix)
    }

    /// Records that `page` holds `tokens` after `before`, unless another page does.
    pub fn publish(&mut self, page: Page, before: Prefix, tokens: &[u32; PAGE_SIZE]) -> Prefix {
        let key = (before, *tokens);
        let publish = || {
            self.clock += 1;
            self.entries[page as usize].contents = Some(Box::new((key, Prefix(self.clock))));
            (page, Prefix(self.clock))
        };
        self.index.entry(key).or_insert_with(publish).1
    }
}
