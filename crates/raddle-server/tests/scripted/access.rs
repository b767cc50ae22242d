//! The key and the origins.

use raddle_engine::text::Tokenizer;
use raddle_server::http::Access;

use crate::support::{CHAT, JSON, Reply, Served};

fn served(key: Option<&str>, origin: Option<&str>) -> Served {
    let origins = Vec::from_iter(origin.map(String::from));
    Served::with(Tokenizer::of_bytes().unwrap(), Access::new(key, &origins).unwrap())
}

#[test]
fn the_key_guards_all_but_health_and_the_page() {
    let served = served(Some("secret"), None);
    for header in [
        "",
        "Authorization: Bearer secre\r\n",
        "Authorization: Bearer secret2\r\n",
        "Authorization: secret\r\n",
    ] {
        for path in ["/v1/models", "/v1/models/m", "/metrics", "/nothing"] {
            assert_eq!(served.get(path, header).error(401)["code"], "invalid_api_key");
        }
        for path in [CHAT, "/v1/completions", "/v1/responses", "/tokenize", "/detokenize"] {
            Reply::read(served.open("POST", path, &format!("{JSON}{header}"), b"")).error(401);
        }
    }
    assert_eq!([served.get("/", "").status, served.get("/health", "").status], [200, 200]);
    assert_eq!(served.get("/v1/models", "Authorization: bearer secret\r\n").ok()["data"][0]["id"], "m");
}

#[test]
fn only_listed_origins_are_allowed() {
    let allows = |listed, origin: &str| {
        let asks = format!("Origin: {origin}\r\nAccess-Control-Request-Method: POST\r\n");
        let served = served(Some("secret"), listed);
        Reply::read(served.open("OPTIONS", CHAT, &asks, b"")).head.contains("access-control-allow-origin")
    };
    assert!(allows(Some("https://a.example/"), "https://a.example"));
    assert!(allows(Some("*"), "https://a.example"));
    assert!(!allows(Some("https://a.example"), "https://b.example"));
    assert!(!allows(None, "https://a.example"));
}

#[test]
fn settings_that_could_never_match_are_refused() {
    assert!(Access::new(Some(""), &[]).is_err());
    assert!(Access::new(None, &["a.example".into()]).is_err());
    assert!(Access::new(None, &["https://a.example/chat".into()]).is_err());
}
