//! Splits PTX into words, strings and single marks.

use crate::{Error, Result};

/// A cursor with one token in view. At the end of the text that token is empty.
pub(super) struct Lexer<'a> {
    rest: &'a str,
    token: &'a str,
    line: u32,
}

pub(super) fn is_word(token: &str) -> bool {
    token.bytes().next().is_some_and(is_word_byte)
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.')
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Result<Self> {
        let mut lexer = Self { rest: text, token: "", line: 1 };
        lexer.advance().map(|_| lexer)
    }

    pub fn peek(&self) -> &'a str {
        self.token
    }

    /// The line of the token in view.
    pub fn line(&self) -> u32 {
        self.line
    }

    /// Gives the token in view, and moves past it.
    pub fn advance(&mut self) -> Result<&'a str> {
        self.skip_blanks()?;
        let length = match self.rest.as_bytes() {
            [] => 0,
            [b'"', ..] => match self.rest[1..].find(['"', '\n']) {
                Some(end) if self.rest[1 + end..].starts_with('"') => end + 2,
                _ => return Err(Error::ptx(self.line, "a string does not end")),
            },
            bytes @ [first, ..] if is_word_byte(*first) => word_length(bytes),
            [mark, ..] if mark.is_ascii_punctuation() => 1,
            [byte, ..] => return Err(Error::ptx(self.line, format!("the byte {byte:#04x} is not PTX"))),
        };
        let (token, rest) = self.rest.split_at(length);
        self.rest = rest;
        Ok(std::mem::replace(&mut self.token, token))
    }

    /// Moves past `token` if it is in view.
    pub fn accept(&mut self, token: &str) -> Result<bool> {
        if self.token == token { self.advance().map(|_| true) } else { Ok(false) }
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.accept(token)? { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub fn expected(&self, what: &str) -> Error {
        match self.token {
            "" => Error::ptx(self.line, format!("expected {what}, but the text ends")),
            token => Error::ptx(self.line, format!("expected {what}, but found `{token}`")),
        }
    }

    fn skip_blanks(&mut self) -> Result<()> {
        loop {
            let length = match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                [b'/', b'*', ..] => match self.rest[2..].find("*/") {
                    Some(end) => end + 4,
                    None => return Err(Error::ptx(self.line, "a comment does not end")),
                },
                [blank, ..] if blank.is_ascii_whitespace() => 1,
                _ => return Ok(()),
            };
            let (blanks, rest) = self.rest.split_at(length);
            self.line += blanks.bytes().filter(|&byte| byte == b'\n').count() as u32;
            self.rest = rest;
        }
    }
}

/// A word may hold `::`, as `L2::128B` does, but a single colon ends a label.
fn word_length(bytes: &[u8]) -> usize {
    let mut length = 0;
    loop {
        match bytes[length..] {
            [b':', b':', ..] => length += 2,
            [byte, ..] if is_word_byte(byte) => length += 1,
            _ => return length,
        }
    }
}
