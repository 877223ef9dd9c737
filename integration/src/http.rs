//! Blocking HTTP requests. They are HTTP/1.0, so a body is never chunked and ends with the connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::settings::wait_timeout;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    headers: Vec<String>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut pairs = self.headers.iter().filter_map(|line| line.split_once(':'));
        pairs.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {} {}", self.status, self.text()))
    }

    /// Turns any status but 2xx into an error.
    pub fn ok(self) -> io::Result<Self> {
        if self.status / 100 == 2 {
            Ok(self)
        } else {
            Err(io::Error::other(format!("{} {}", self.status, self.text())))
        }
    }
}

/// `address` is `host:port`, or the path of a Unix socket.
pub fn get(address: &str, path: &str) -> io::Result<Reply> {
    request(address, "GET", path, &[], b"")
}

pub fn post_json(address: &str, path: &str, body: &serde_json::Value) -> io::Result<Reply> {
    let headers = [("Content-Type", "application/json"), ("Accept", "application/json")];
    request(address, "POST", path, &headers, body.to_string().as_bytes())
}

pub fn request(address: &str, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> io::Result<Reply> {
    read_body(open(address, method, path, headers, body)?)
}

pub(crate) fn get_over_tls(address: &str, path: &str, tls: Arc<ClientConfig>) -> io::Result<Reply> {
    let host = address.rsplit_once(':').unwrap().0.to_owned();
    let session = ClientConnection::new(tls, host.try_into().unwrap()).unwrap();
    read_body(send(Box::new(StreamOwned::new(session, connect_tcp(address)?)), address, "GET", path, &[], b"")?)
}

fn read_body((mut reply, mut rest): (Reply, impl BufRead)) -> io::Result<Reply> {
    let length = reply.header("Content-Length").and_then(|length| length.parse().ok());
    rest.by_ref().take(length.unwrap_or(u64::MAX)).read_to_end(&mut reply.body)?;
    Ok(reply)
}

/// Returns at the end of the headers, with the body still to be read.
pub fn open(
    address: &str,
    method: &str,
    path: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> io::Result<(Reply, impl BufRead + use<>)> {
    if !address.starts_with('/') {
        return send(Box::new(connect_tcp(address)?), address, method, path, headers, body);
    }
    let stream = UnixStream::connect(address)?;
    stream.set_read_timeout(Some(wait_timeout()))?;
    send(Box::new(stream), "localhost", method, path, headers, body)
}

trait Connection: Read + Write + Send {}

impl<T: Read + Write + Send> Connection for T {}

fn connect_tcp(address: &str) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(wait_timeout()))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn send(
    mut stream: Box<dyn Connection>,
    host: &str,
    method: &str,
    path: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> io::Result<(Reply, BufReader<Box<dyn Connection>>)> {
    let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let head = format!("{method} {path} HTTP/1.0\r\nHost: {host}\r\nContent-Length: {}\r\n{headers}\r\n", body.len());
    stream.write_all(&[head.as_bytes(), body].concat())?;
    let mut rest = BufReader::new(stream);
    let head = rest.by_ref().lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let headers = head.collect::<io::Result<Vec<_>>>()?;
    let status = headers.first().and_then(|line| line.split(' ').nth(1)?.parse().ok());
    let status = status.ok_or_else(|| io::Error::other(format!("{host} did not answer in HTTP: {headers:?}")))?;
    Ok((Reply { status, headers, body: Vec::new() }, rest))
}

/// Runs `work` on a thread whose new sockets belong to this user.
pub fn as_user<T: Send>(uid: u32, work: impl FnOnce() -> T + Send) -> T {
    let on_thread = || {
        // Unlike `setuid`, this changes only the calling thread.
        nix::unistd::setfsuid(uid.into());
        work()
    };
    std::thread::scope(|scope| scope.spawn(on_thread).join()).unwrap()
}
