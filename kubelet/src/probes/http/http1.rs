//! Reads an HTTP/1 response, accepting what Go's client accepts. hyper is stricter in some places (versions, a space in a
//! header's name, the number of headers) and laxer in others, and either would change a probe's result.
//!
//! Only the few headers that matter are kept, so memory does not grow with the response.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::sync::Mutex;

use super::url::is_one_of;
use super::{HttpError, MAX_BODY_BYTES};

/// The rest of a longer line is checked and dropped.
const MAX_LINE_BYTES: usize = 16 << 10;
const MAX_CHUNK_LINE_BYTES: usize = 4096;
const MAX_INTERIM_RESPONSES: usize = 1000;
/// After this much of a response, each further [`PACED_BYTES`] wait for a turn that the whole node shares. That bounds
/// the CPU time that pods can take by answering with megabytes.
const UNPACED_BYTES: usize = 256 << 10;
const PACED_BYTES: usize = 16 << 10;
static TURN: Mutex<()> = Mutex::const_new(());

pub(super) struct Head {
    pub(super) status: i32,
    pub(super) location: Option<String>,
    pub(super) framing: Framing,
}

/// How the end of the body is found.
#[derive(Clone, Copy)]
pub(super) enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

/// The first value of each header that matters.
#[derive(Default)]
struct Headers {
    location: Option<String>,
    length: Option<String>,
    lengths_differ: bool,
    encoding: Option<String>,
    has_many_encodings: bool,
}

pub(super) struct Reader<R> {
    stream: BufReader<R>,
    consumed: usize,
    next_turn_at: usize,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub(super) fn new(stream: R) -> Self {
        Self { stream: BufReader::new(stream), consumed: 0, next_turn_at: UNPACED_BYTES }
    }

    /// The head of the final response.
    pub(super) async fn head(&mut self) -> Result<Head, HttpError> {
        if self.peek().await?.is_empty() {
            return Err(HttpError::NoResponse);
        }
        for _ in 0..MAX_INTERIM_RESPONSES {
            let head = self.any_head().await.map_err(|cause| HttpError::Broken(cause.into()))?;
            if head.status == 101 || !(100..200).contains(&head.status) {
                return Ok(head);
            }
        }
        Err(HttpError::Malformed("too many 1xx informational responses".to_owned()))
    }

    /// At most [`MAX_BODY_BYTES`] of the body. What follows them is not read, and so not checked.
    pub(super) async fn body(&mut self, framing: Framing) -> Result<Vec<u8>, HttpError> {
        let mut body = Vec::new();
        match framing {
            Framing::Length(length) => self.read_into(&mut body, length).await?,
            // A server that closes its socket without having read the request resets the connection.
            Framing::UntilClose => _ = self.read_into(&mut body, u64::MAX).await,
            Framing::Chunked => loop {
                let size = self.chunk_size().await?;
                if size == 0 {
                    self.headers().await?;
                    break;
                }
                self.read_into(&mut body, size).await?;
                if body.len() == MAX_BODY_BYTES {
                    break;
                }
                if self.raw_line().await?.0 != b"\r" {
                    return Err(HttpError::Malformed("malformed chunked encoding".to_owned()));
                }
            },
        }
        Ok(body)
    }

    async fn any_head(&mut self) -> Result<Head, HttpError> {
        let line = self.line().await?.0;
        let line = String::from_utf8_lossy(&line);
        let (version, rest) = line.split_once(' ').ok_or_else(|| malformed("malformed HTTP response", &line))?;
        let code = rest.trim_start_matches(' ').split(' ').next().unwrap_or_default();
        let status = code.parse().ok().filter(|status| code.len() == 3 && *status >= 0);
        let status = status.ok_or_else(|| malformed("malformed HTTP status code", code))?;
        let &[b'H', b'T', b'T', b'P', b'/', major @ b'0'..=b'9', b'.', minor @ b'0'..=b'9'] = version.as_bytes() else {
            return Err(malformed("malformed HTTP version", version));
        };
        let headers = self.headers().await?;

        // HTTP/1.0 has no transfer encodings, so there the header means nothing.
        let encoding = headers.encoding.filter(|_| [major, minor] >= *b"11" || [major, minor] == *b"00");
        if let Some(encoding) =
            encoding.as_ref().filter(|it| headers.has_many_encodings || !it.eq_ignore_ascii_case("chunked"))
        {
            return Err(malformed("unsupported transfer encoding:", encoding));
        }
        if headers.lengths_differ {
            return Err(HttpError::Malformed(
                "http: message cannot contain multiple Content-Length headers".to_owned(),
            ));
        }
        let parse = |text: String| {
            let length = text.parse::<i64>().ok().filter(|_| text.bytes().all(|c| c.is_ascii_digit()));
            length.map(i64::cast_unsigned).ok_or_else(|| malformed("bad Content-Length", &text))
        };
        let framing = match (status, encoding, headers.length.map(parse).transpose()?) {
            (100..200 | 204 | 304, ..) => Framing::Length(0),
            (_, Some(_), _) => Framing::Chunked,
            (_, None, length) => length.map_or(Framing::UntilClose, Framing::Length),
        };
        Ok(Head { status, location: headers.location.filter(|location| !location.is_empty()), framing })
    }

    /// Reads up to and including the empty line.
    async fn headers(&mut self) -> Result<Headers, HttpError> {
        let mut headers = Headers::default();
        loop {
            let (mut line, mut has_control) = self.line().await?;
            if line.is_empty() {
                return Ok(headers);
            }
            let colon = line.iter().position(|c| *c == b':').filter(|colon| *colon > 0 && line[0] != b' ');
            while matches!(self.peek().await?.first(), Some(b' ' | b'\t')) {
                let (folded, folded_has_control) = self.line().await?;
                line.truncate(line.trim_ascii_end().len());
                line.extend([b' '].iter().chain(folded.trim_ascii()));
                line.truncate(MAX_LINE_BYTES);
                has_control |= folded_has_control;
            }
            // A name with a space in it is accepted, but is not the name of any header that matters.
            let is_name = |name: &[u8]| name.iter().all(|c| is_one_of(*c, b" !#$%&'*+-.^_`|~"));
            let Some(colon) = colon.filter(|colon| is_name(&line[..*colon]) && !has_control) else {
                return Err(malformed("malformed MIME header line:", &String::from_utf8_lossy(&line)));
            };
            let is = |name: &str| line[..colon].eq_ignore_ascii_case(name.as_bytes());
            let value = || String::from_utf8_lossy(line[colon + 1..].trim_ascii()).into_owned();
            if is("Location") {
                headers.location.get_or_insert_with(value);
            } else if is("Content-Length") {
                headers.lengths_differ |= *headers.length.get_or_insert_with(value) != value();
            } else if is("Transfer-Encoding") {
                headers.has_many_encodings |= headers.encoding.replace(value()).is_some();
            }
        }
    }

    async fn chunk_size(&mut self) -> Result<u64, HttpError> {
        let line = self.raw_line().await?.0;
        let line = String::from_utf8_lossy(&line);
        let Some(line) = line.strip_suffix('\r').filter(|line| line.len() < MAX_CHUNK_LINE_BYTES) else {
            return Err(HttpError::Malformed("chunked line is too long, or ends with bare LF".to_owned()));
        };
        let digits = line.trim_end_matches([' ', '\t']).split(';').next().unwrap_or_default();
        let size = u64::from_str_radix(digits, 16).ok().filter(|_| digits.len() <= 16 && !digits.starts_with('+'));
        size.ok_or_else(|| HttpError::Malformed("invalid byte in chunk length".to_owned()))
    }

    /// Appends `length` bytes, or as many as fill the body.
    async fn read_into(&mut self, body: &mut Vec<u8>, length: u64) -> Result<(), HttpError> {
        let end = usize::try_from(length).unwrap_or(usize::MAX).saturating_add(body.len()).min(MAX_BODY_BYTES);
        while body.len() < end {
            let available = self.peek().await?;
            let count = available.len().min(end - body.len());
            if count == 0 {
                return Err(HttpError::UnexpectedEof);
            }
            body.extend_from_slice(&available[..count]);
            self.consume(count);
        }
        Ok(())
    }

    /// A line without its LF or CRLF, and whether it has a control character other than a tab.
    async fn line(&mut self) -> Result<(Vec<u8>, bool), HttpError> {
        let (mut line, has_control) = self.raw_line().await?;
        line.pop_if(|last| *last == b'\r');
        Ok((line, has_control))
    }

    /// As [`Self::line`], but with the CR.
    async fn raw_line(&mut self) -> Result<(Vec<u8>, bool), HttpError> {
        let (mut line, mut controls, mut ends_with_cr) = (Vec::new(), 0, false);
        loop {
            let available = self.peek().await?;
            if available.is_empty() {
                return Err(HttpError::UnexpectedEof);
            }
            let end = available.iter().position(|c| *c == b'\n');
            let part = &available[..end.unwrap_or(available.len())];
            controls += part.iter().filter(|c| c.is_ascii_control() && **c != b'\t').count();
            ends_with_cr = part.last().map_or(ends_with_cr, |last| *last == b'\r');
            line.extend_from_slice(&part[..part.len().min(MAX_LINE_BYTES - line.len())]);
            let count = end.map_or(part.len(), |end| end + 1);
            self.consume(count);
            if end.is_some() {
                return Ok((line, controls > usize::from(ends_with_cr)));
            }
        }
    }

    /// The bytes that have arrived. Empty at the end of the stream.
    async fn peek(&mut self) -> Result<&[u8], HttpError> {
        if self.consumed >= self.next_turn_at {
            self.next_turn_at = self.consumed + PACED_BYTES;
            let _turn = TURN.lock().await;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        match self.stream.fill_buf().await {
            // Many small servers close their socket with no TLS `close_notify`.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(&[]),
            result => result.map_err(HttpError::Read),
        }
    }

    fn consume(&mut self, count: usize) {
        self.stream.consume(count);
        self.consumed += count;
    }
}

fn malformed(what: &str, text: &str) -> HttpError {
    HttpError::Malformed(format!("{what} {:?}", &text[..text.floor_char_boundary(200)]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `STATUS BODY`, or which part could not be read.
    async fn outcome(response: &str) -> String {
        let mut reader = Reader::new(response.as_bytes());
        let Ok(head) = reader.head().await else { return "bad head".to_owned() };
        match reader.body(head.framing).await {
            Ok(body) => format!("{} {}", head.status, String::from_utf8_lossy(&body)),
            Err(_) => "bad body".to_owned(),
        }
    }

    /// The outcomes are those of Go 1.24's client.
    #[tokio::test]
    async fn a_response_is_accepted_exactly_if_upstream_accepts_it() {
        for (response, expected) in [
            ("HTTP/1.1 200\n\nok", "200 ok"),
            ("HTTP/1.0   200  \x01\n\n", "200 "),
            ("HTTP/2.0 200 OK\r\n\r\n", "200 "),
            ("HTTP/0.9 999 \r\n\r\n", "999 "),
            ("HTTP/1.1 099 x\r\n\r\n", "99 "),
            ("HTTP/2 200 OK\r\n\r\n", "bad head"),
            ("http/1.1 200 OK\r\n\r\n", "bad head"),
            ("HTTP/1.1 200OK\r\n\r\n", "bad head"),
            ("HTTP/1.1\t200 OK\r\n\r\n", "bad head"),
            ("\r\nHTTP/1.1 200 OK\r\n\r\n", "bad head"),
            ("ok\n", "bad head"),
            ("", "bad head"),
            ("HTTP/1.1 200 OK\r\n", "bad head"),
            ("HTTP/1.1 200 OK\r\nA: b\r\n", "bad head"),
            ("HTTP/1.1 200 OK\r\nA: b\r\n\tc\r\n \r\n\r\n", "200 "),
            ("HTTP/1.1 200 OK\r\n A: b\r\n\r\n", "bad head"),
            ("HTTP/1.1 200 OK\r\nA b : é\r\nC:\r\n\r\n", "200 "),
            ("HTTP/1.1 200 OK\r\nno colon\r\n\r\n", "bad head"),
            ("HTTP/1.1 200 OK\r\n: b\r\n\r\n", "bad head"),
            ("HTTP/1.1 200 OK\r\nA(: b\r\n\r\n", "bad head"),
            ("HTTP/1.1 200 OK\r\nA: \0\r\n\r\n", "bad head"),
            ("HTTP/1.1 200 OK\r\nA: b\r\r\n\r\n", "bad head"),
            ("HTTP/1.1 200 OK\r\nContent-Length : 1\r\n\r\nok", "200 ok"),
            ("HTTP/1.1 200 OK\r\ncontent-length:\r\n 01\r\n\r\nok", "200 o"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nok", "200 ok"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 1\r\n\r\nok", "bad head"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\n\r\nok", "bad head"),
            ("HTTP/1.1 200 OK\r\nContent-Length: +2\r\n\r\nok", "bad head"),
            ("HTTP/1.1 200 OK\r\nContent-Length:\r\n\r\n", "bad head"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok", "bad body"),
            ("HTTP/1.1 204 x\r\nContent-Length: 3\r\n\r\n", "204 "),
            ("HTTP/1.1 100 x\r\n\r\nHTTP/1.1 103 x\r\nA: b\r\n\r\nHTTP/1.1 200 OK\r\n\r\nok", "200 ok"),
            ("HTTP/1.1 101 x\r\n\r\n", "101 "),
            (
                "HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n1;a=b\r\no\r\n1 \r\nk\r\n0\r\nA: b\r\n\r\n",
                "200 ok",
            ),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n2\r\nok\r\n", "bad body"),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n2\r\nok\r\n0\r\n", "bad body"),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n2\nok\n0\n\n", "bad body"),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n1\r\nok\r\n0\r\n\r\n", "bad body"),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\nok", "bad body"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", "200 "),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: identity\r\n\r\n", "bad head"),
            ("HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nok", "200 ok"),
        ] {
            assert_eq!(outcome(response).await, expected, "{response:?}");
        }
    }

    #[tokio::test]
    async fn long_headers_are_accepted_and_a_long_body_is_cut() {
        let (many, long) = ("Set-Cookie: a=b\r\n".repeat(5000), "x".repeat(300 << 10));
        let response = format!("HTTP/1.1 200 OK\r\n{many}Long: {long}\r\nContent-Length: 999999999\r\n\r\n{long}");
        assert_eq!(outcome(&response).await, format!("200 {}", &long[..MAX_BODY_BYTES]));
        assert_eq!(outcome(&format!("HTTP/1.1 200 OK\r\nLong: {long}\0\r\n\r\n")).await, "bad head");
        let interim = "HTTP/1.1 103 Early Hints\r\n\r\n".repeat(MAX_INTERIM_RESPONSES);
        assert_eq!(outcome(&format!("{interim}HTTP/1.1 200 OK\r\n\r\n")).await, "bad head");
    }
}
