//! A Hub on loopback that serves one model, and fails on request.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Value, json};

use crate::support::{files_in, fixture};

pub const ID: &str = "loom/tiny";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What goes wrong with the download of a file.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Half of it is sent, then the connection closes.
    Cut,
    /// Half of it is sent, then nothing more.
    Stall,
    /// The storage behind the Hub sends an error page.
    ErrorPage,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// Makes the model gated, for all but this token.
    pub token: Option<&'static str>,
    pub fault: Option<(&'static str, Fault)>,
    /// Closes every connection without an answer.
    pub down: bool,
    pub requests: usize,
    /// The files whose contents were asked for.
    pub downloads: Vec<String>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    /// Serves the files of a fixture under [`ID`].
    pub fn start(model: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = State { files: files_in(&fixture(model)).collect(), ..State::default() };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                thread::spawn(move || serve(&stream, &state));
            }
        });
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

impl Response {
    fn json(body: Value) -> Self {
        Self { status: 200, headers: String::new(), body: body.to_string().into_bytes(), fault: None }
    }

    fn error(status: u16, code: &str) -> Self {
        Self { status, headers: format!("X-Error-Code: {code}\r\n"), ..Self::json(json!({"error": code})) }
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some((method, rest)) = head.first().and_then(|line| line.split_once(' ')) else { return Ok(()) };
    let path = rest.split([' ', '?']).next().unwrap();
    let token = head.iter().find_map(|line| line.strip_prefix("authorization: Bearer "));

    let response = state.lock().unwrap().respond(method, path, token);
    let Some(Response { status, headers, body, fault }) = response else { return Ok(()) };
    let length = body.len();
    write!(stream, "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n")?;
    if method == "GET" {
        stream.write_all(&body[..if fault.is_some() { length / 2 } else { length }])?;
    }
    if let Some(Fault::Stall) = fault {
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}

impl State {
    fn respond(&mut self, method: &str, path: &str, token: Option<&str>) -> Option<Response> {
        self.requests += 1;
        if self.down {
            return None;
        }
        Some(if path == format!("/api/models/{ID}") {
            Response::json(json!({"id": ID, "sha": COMMIT}))
        } else if path == format!("/api/models/{ID}/tree/{COMMIT}") {
            let entry = |(path, body): (_, &Vec<u8>)| json!({"type": "file", "oid": etag(body), "size": body.len(), "path": path});
            Response::json(self.files.iter().map(entry).collect())
        } else if let Some(file) = path.strip_prefix(&format!("/{ID}/resolve/{COMMIT}/")) {
            match (self.token, token) {
                (Some(_), None) => Response::error(401, "GatedRepo"),
                (Some(wanted), Some(given)) if given != wanted => Response::error(403, "GatedRepo"),
                _ => self.file(method, file),
            }
        } else {
            Response::error(if token.is_some() { 404 } else { 401 }, "RepoNotFound")
        })
    }

    fn file(&mut self, method: &str, file: &str) -> Response {
        let body = self.files[file].clone();
        let mut fault = None;
        if method == "GET" {
            self.downloads.push(file.to_owned());
            fault = self.fault.filter(|&(faulty, _)| faulty == file).map(|(_, fault)| fault);
        }
        if let Some(Fault::ErrorPage) = fault {
            return Response::error(403, "AccessDenied");
        }
        let headers = format!("ETag: \"{}\"\r\nX-Repo-Commit: {COMMIT}\r\n", etag(&body));
        Response { status: 200, headers, body, fault }
    }
}

fn etag(body: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    body.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
