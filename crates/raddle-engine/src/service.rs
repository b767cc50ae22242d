//! An engine on a thread of its own, for any number of callers.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::sequence::Rules;
use crate::{Engine, EngineOptions, Error, Event, Model, Request, RequestId, Result, Stats};

type Sink = Box<dyn FnMut(Event) + Send>;

/// Whether an engine makes progress.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    /// It is idle, or its steps end.
    Working,
    /// It has work, and no step has ended for 30 seconds on a GPU or 10 minutes on the CPU.
    Stalled,
    /// The device failed, for this reason. Every open request has been told, and no new one is taken.
    Failed(String),
}

enum Command {
    Submit(u64, Box<Request>, Sink),
    Cancel(u64),
    Stop,
}

#[derive(Default)]
struct Status {
    stats: Stats,
    /// When the engine last made progress, unless it is idle.
    busy_since: Option<Instant>,
    failure: Option<String>,
}

fn lock(status: &Mutex<Status>) -> MutexGuard<'_, Status> {
    status.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A running engine. Dropping it ends the open requests with an error.
pub struct Service {
    rules: Rules,
    commands: Sender<Command>,
    status: Arc<Mutex<Status>>,
    patience: Duration,
    next_ticket: AtomicU64,
    thread: Option<JoinHandle<()>>,
}

/// Keeps a request alive. Dropping it cancels the request.
pub struct Ticket {
    number: u64,
    commands: Sender<Command>,
}

impl Service {
    /// Compiles all that requests can need, and starts the engine's thread.
    pub fn start(model: Model, options: &EngineOptions) -> Result<Self> {
        let patience = Duration::from_secs(if model.device.gpu_info().is_some() { 30 } else { 600 });
        let engine = Engine::new(model, options)?;
        let rules = engine.rules().clone();
        if options.max_model_len.is_none() && rules.context < engine.model().context() {
            let whole = engine.model().context();
            tracing::warn!(
                "the cache holds {} tokens, so sequences end there and not at {whole}",
                rules.context
            );
        }
        let status = Arc::new(Mutex::new(Status { stats: engine.stats(), ..Status::default() }));
        let (commands, inbox) = channel();
        let worker =
            Worker { engine, inbox, status: status.clone(), sinks: HashMap::new(), requests: HashMap::new() };
        let thread = Some(thread::spawn(|| worker.run()));
        Ok(Self { rules, commands, status, patience, next_ticket: AtomicU64::new(0), thread })
    }

    /// The longest sequence that is served, answer included.
    pub fn context(&self) -> usize {
        self.rules.context
    }

    /// The number of logits.
    pub fn vocab(&self) -> usize {
        self.rules.vocab
    }

    /// Says what is wrong with a request, if anything.
    pub fn check(&self, request: &Request) -> Result<()> {
        self.rules.check(request).map(drop)
    }

    /// Checks a request and queues it. `sink` gets its events on the engine's thread, and must never block.
    pub fn submit(&self, request: Request, sink: Sink) -> Result<Ticket> {
        self.check(&request)?;
        let number = self.next_ticket.fetch_add(1, Ordering::Relaxed);
        // Under the lock, so that a request is either refused here or found by the failing worker.
        let status = lock(&self.status);
        match &status.failure {
            None if self.commands.send(Command::Submit(number, Box::new(request), sink)).is_ok() => {
                Ok(Ticket { number, commands: self.commands.clone() })
            }
            failure => Err(Error::Stopped(failure.clone().unwrap_or("its thread has ended".into()))),
        }
    }

    /// The load and the totals, as of the latest step.
    pub fn stats(&self) -> Stats {
        lock(&self.status).stats
    }

    /// Whether the engine makes progress.
    pub fn health(&self) -> Health {
        match &*lock(&self.status) {
            Status { failure: Some(reason), .. } => Health::Failed(reason.clone()),
            Status { busy_since: Some(since), .. } if since.elapsed() > self.patience => Health::Stalled,
            _ => Health::Working,
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // Both fail only if the thread has ended already. A stalled one might never end.
        let _ = self.commands.send(Command::Stop);
        if self.health() != Health::Stalled {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // With the engine gone, there is nothing to cancel.
        let _ = self.commands.send(Command::Cancel(self.number));
    }
}

struct Worker {
    engine: Engine,
    inbox: Receiver<Command>,
    status: Arc<Mutex<Status>>,
    sinks: HashMap<RequestId, (u64, Sink)>,
    /// By ticket.
    requests: HashMap<u64, RequestId>,
}

impl Worker {
    fn run(mut self) {
        let reason = match catch_unwind(AssertUnwindSafe(|| self.serve())) {
            Ok(Ok(())) => "it was shut down".to_owned(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "its thread panicked".to_owned(),
        };
        lock(&self.status).failure = Some(reason.clone());
        let unread = self.inbox.try_iter().filter_map(|command| match command {
            Command::Submit(.., sink) => Some(sink),
            _ => None,
        });
        for mut sink in self.sinks.into_values().map(|(_, sink)| sink).chain(unread) {
            sink(Event::Failed(Error::Stopped(reason.clone())));
        }
    }

    fn serve(&mut self) -> Result<()> {
        loop {
            let mut next =
                if self.engine.is_idle() { self.inbox.recv().ok() } else { self.inbox.try_recv().ok() };
            while let Some(command) = next {
                match command {
                    Command::Submit(ticket, request, sink) => self.submit(ticket, *request, sink),
                    Command::Cancel(ticket) => self.cancel(ticket),
                    Command::Stop => return Ok(()),
                }
                next = self.inbox.try_recv().ok();
            }
            self.publish(false);
            let progressed = self.engine.step()?;
            // Before the events, so that whoever has seen a request end finds it in the totals.
            self.publish(progressed);
            self.deliver();
            if !progressed {
                thread::yield_now();
            }
        }
    }

    fn submit(&mut self, ticket: u64, request: Request, mut sink: Sink) {
        match self.engine.submit(request) {
            Ok(id) => {
                self.requests.insert(ticket, id);
                self.sinks.insert(id, (ticket, sink));
            }
            Err(error) => sink(Event::Failed(error)),
        }
    }

    fn cancel(&mut self, ticket: u64) {
        if let Some(id) = self.requests.remove(&ticket) {
            self.sinks.remove(&id);
            self.engine.cancel(id);
        }
    }

    fn publish(&self, progressed: bool) {
        let mut status = lock(&self.status);
        let since = status.busy_since.filter(|_| !progressed).unwrap_or_else(Instant::now);
        (status.stats, status.busy_since) =
            (self.engine.stats(), Some(since).filter(|_| !self.engine.is_idle()));
    }

    fn deliver(&mut self) {
        while let Some((id, event)) = self.engine.next_event() {
            let Some((ticket, sink)) = self.sinks.get_mut(&id) else { continue };
            let is_last = matches!(event, Event::Finished(_) | Event::Failed(_));
            sink(event);
            if is_last {
                self.requests.remove(ticket);
                self.sinks.remove(&id);
            }
        }
    }
}
