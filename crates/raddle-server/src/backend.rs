//! What the protocol needs of an engine.

use raddle_engine::{Event, Health, Request, Result, Service, Stats};

/// Takes a request's events on the engine's thread, and never blocks.
pub type Sink = Box<dyn FnMut(Event) + Send>;

/// A [`Service`], or a script that stands in for one in tests.
pub trait Backend: Send + Sync {
    /// The longest sequence.
    fn context(&self) -> usize;
    /// The number of logits.
    fn vocab(&self) -> usize;
    /// Starts a request. Dropping what it returns cancels the request.
    fn submit(&self, request: Request, sink: Sink) -> Result<Box<dyn Send>>;
    /// The load and the totals.
    fn stats(&self) -> Stats;
    /// Whether requests make progress.
    fn health(&self) -> Health;
}

impl Backend for Service {
    fn context(&self) -> usize {
        self.context()
    }

    fn vocab(&self) -> usize {
        self.vocab()
    }

    fn submit(&self, request: Request, sink: Sink) -> Result<Box<dyn Send>> {
        Ok(Box::new(self.submit(request, sink)?))
    }

    fn stats(&self) -> Stats {
        self.stats()
    }

    fn health(&self) -> Health {
        self.health()
    }
}
