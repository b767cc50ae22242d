//! The routes that generate. When a client leaves, its future or its body is dropped, and so are its tickets.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;

use super::App;
use super::routes::{Json, JsonBody};
use crate::error::{ApiError, Result};
use crate::generation::Generation;
use crate::limits;
use crate::protocol::{Asked, Events, Route, Writer};

pub(super) async fn generate(app: Arc<App>, route: Route, body: JsonBody) -> Result<Response> {
    let arrived = Instant::now();
    let read = body.read(&app, move |model, body| {
        let Asked { job, writer, streams } = route.read(model, body)?;
        Ok((job.compile(model)?, writer, streams))
    });
    let (compiled, writer, streams) = read.await?;
    let seats = app.seats.clone().try_acquire_many_owned(compiled.job.sequences() as u32).map_err(|_| {
        let message = format!("the queue of {} sequences is full; try again shortly", limits::QUEUE);
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded")
    })?;
    let generation = Generation::start(&app.model, compiled, Some(seats))?;
    let mut exchange = Exchange { app, generation, writer, arrived };
    if !streams {
        while exchange.advance(&mut Events::default()).await? {}
        return Ok(Json(exchange.writer.whole(exchange.generation.usage())).into_response());
    }
    let chunks = stream::unfold(Some(exchange), |exchange| async {
        let (chunk, rest) = exchange?.next_chunk().await;
        Some((Ok::<_, Infallible>(chunk), rest))
    });
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    Ok((headers, [("x-accel-buffering", "no")], Body::from_stream(chunks)).into_response())
}

struct Exchange {
    app: Arc<App>,
    generation: Generation,
    writer: Box<dyn Writer>,
    arrived: Instant,
}

impl Exchange {
    /// Writes the next update, or says that there is none left.
    async fn advance(&mut self, events: &mut Events) -> Result<bool> {
        let Some(update) = self.generation.next().await? else { return Ok(false) };
        self.app.metrics.observe(&update, self.arrived.elapsed());
        self.writer.update(update, self.generation.usage(), events)?;
        Ok(true)
    }

    /// The next bytes of a stream, and the exchange unless they are its last.
    async fn next_chunk(mut self) -> (String, Option<Self>) {
        let mut events = Events::default();
        let outcome = loop {
            match self.advance(&mut events).await {
                Ok(true) if events.0.is_empty() => {}
                Ok(true) => return (events.0, Some(self)),
                ended => break ended.map(|_| self.generation.usage()),
            }
        };
        self.writer.end(outcome, &mut events);
        (events.0, None)
    }
}
