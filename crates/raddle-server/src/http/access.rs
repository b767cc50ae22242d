//! Who may use the server: the key, and the web origins.

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, RETRY_AFTER};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::Error;
use crate::error::ApiError;

/// A digest of the key. Digests have one length, so comparing them does not reveal the key's.
type KeyDigest = [u8; 32];

/// Who may use the server. By default anyone who reaches it, but no page of another origin.
#[derive(Default)]
pub struct Access {
    pub(super) key: Option<KeyDigest>,
    origins: Vec<HeaderValue>,
}

impl Access {
    /// Requests must bring `key` as their bearer token. Pages of `origins`, or of all for `*`, may send them.
    pub fn new(key: Option<&str>, origins: &[String]) -> Result<Self, Error> {
        if key.is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::Unusable("the API key must be visible ASCII characters, at least one".into()));
        }
        let origins = origins.iter().map(|origin| parse_origin(origin)).collect::<Result<_, _>>()?;
        Ok(Self { key: key.map(|key| Sha256::digest(key).into()), origins })
    }

    pub(super) fn cors(self) -> CorsLayer {
        let is_open = self.origins.iter().any(|origin| origin == "*");
        CorsLayer::new()
            .allow_origin(if is_open { AllowOrigin::any() } else { AllowOrigin::list(self.origins) })
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([RETRY_AFTER])
    }
}

fn parse_origin(origin: &str) -> Result<HeaderValue, Error> {
    let trimmed = origin.trim().trim_end_matches('/');
    let is_origin = |uri: Uri| uri.scheme().is_some() && uri.path_and_query().is_none_or(|path| path == "/");
    let header = HeaderValue::from_str(trimmed)
        .ok()
        .filter(|_| trimmed == "*" || trimmed.parse().is_ok_and(is_origin));
    header.ok_or_else(|| {
        Error::Unusable(format!("{origin:?} is not an origin; write https://HOST[:PORT] or *"))
    })
}

pub(super) async fn require_key(
    State(key): State<Option<KeyDigest>>,
    request: Request,
    next: Next,
) -> Response {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given =
        header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token);
    if key.is_none_or(|key| Sha256::digest(given.trim())[..].ct_eq(&key).into()) {
        return next.run(request).await;
    }
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
    ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key").into_response()
}
