//! The table of routes, and those that do not generate.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Path, Request, State};
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use raddle_engine::Health;
use serde_json::{Value, json};
use uuid::Uuid;

use super::generate::generate;
use super::{Access, App, access};
use crate::error::{ApiError, Result};
use crate::protocol::{Route, parse_json, tokenize};
use crate::{ServedModel, limits};

type Shared = State<Arc<App>>;

pub(super) fn router(app: Arc<App>, access: Access) -> Router {
    let mut guarded = Router::new();
    for route in Route::ALL {
        guarded = guarded.route(route.path(), post(move |State(app), body| generate(app, route, body)));
    }
    guarded
        .route("/tokenize", post(|app: Shared, body: JsonBody| async move { body.read(&app, tokenize::tokenize).await.map(Json) }))
        .route("/detokenize", post(|app: Shared, body: JsonBody| async move { body.read(&app, tokenize::detokenize).await.map(Json) }))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(one_model))
        .route("/metrics", get(metrics))
        .method_not_allowed_fallback(wrong_method)
        .fallback(no_route)
        .layer(middleware::from_fn_with_state(access.key, access::require_key))
        .route("/", get(page).fallback(wrong_method))
        .route("/health", get(health).fallback(wrong_method))
        .layer(DefaultBodyLimit::max(limits::BODY_BYTES))
        .layer(access.cors())
        .with_state(app)
}

pub(super) struct Json(pub Value);

impl IntoResponse for Json {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, "application/json")], self.0.to_string()).into_response()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        match self.status {
            StatusCode::TOO_MANY_REQUESTS => response.headers_mut().insert(RETRY_AFTER, 1.into()),
            StatusCode::UNAUTHORIZED => {
                response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            _ => None,
        };
        response
    }
}

/// A body within the limit that claims to be JSON.
pub(super) struct JsonBody(Bytes);

impl<S: Send + Sync> FromRequest<S> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        // Any web page can post other types without the browser asking this server first.
        let media_type =
            request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        if !media_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
            let message = "the request needs the header `Content-Type: application/json`";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        Bytes::from_request(request, state).await.map(Self).map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError::new(status, format!("the body is over the limit of {} bytes", limits::BODY_BYTES))
            }
            status => ApiError::new(status, rejection.body_text()),
        })
    }
}

impl JsonBody {
    /// Parses and tokenizes on a thread that carries no streams.
    pub async fn read<T: Send + 'static>(
        self,
        app: &Arc<App>,
        reader: impl FnOnce(&ServedModel, Value) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let app = app.clone();
        let task = tokio::task::spawn_blocking(move || reader(&app.model, parse_json(&self.0)?));
        task.await.map_err(ApiError::internal)?
    }
}

fn describe(app: &App, name: &str) -> Value {
    let context = app.model.backend.context();
    json!({"id": name, "object": "model", "created": app.started, "owned_by": "raddle", "max_model_len": context})
}

async fn models(app: Shared) -> Json {
    let data: Vec<_> = app.model.names.iter().map(|name| describe(&app, name)).collect();
    Json(json!({"object": "list", "data": data}))
}

async fn one_model(app: Shared, Path(name): Path<String>) -> Result<Json> {
    app.model.check_name(&name).map(|()| Json(describe(&app, &name)))
}

async fn health(app: Shared) -> Result<()> {
    let message = match app.model.backend.health() {
        Health::Working => return Ok(()),
        Health::Stalled => "the engine has work, and makes no progress",
        // The cause is for the log: this route needs no key.
        Health::Failed(_) => "the engine has stopped",
    };
    Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message))
}

async fn metrics(app: Shared) -> impl IntoResponse {
    let text = app.metrics.render(app.model.name(), app.model.backend.stats());
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn page() -> impl IntoResponse {
    let nonce = Uuid::new_v4().simple().to_string();
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    ([(CONTENT_SECURITY_POLICY, policy)], Html(include_str!("chat.html").replace("{nonce}", &nonce)))
}

async fn no_route(uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {}; answers come from /v1/chat/completions, /v1/completions and /v1/responses",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
