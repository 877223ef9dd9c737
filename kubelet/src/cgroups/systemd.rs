//! The systemd cgroup driver. systemd overwrites the files of a slice whose limits it was not told, so limits are set
//! through its API. The calls use its private socket, which exists even with no bus daemon.
//!
//! The D-Bus client is our own, because systemd gives `org.freedesktop.systemd1` as the sender there, and `zbus` 6.11
//! accepts only a unique name: against systemd 252, every call takes effect and then fails with "Invalid unique name".

use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::limits::Limits;

const SOCKET: &str = "/run/systemd/private";
const DEADLINE: Duration = Duration::from_secs(30);
const INFINITY: u64 = u64::MAX;
const DEFAULT_PERIOD_MICROS: u64 = 100_000;
const MAX_MESSAGE_BYTES: usize = 1 << 20;

// Message types.
const METHOD_CALL: u8 = 1;
const METHOD_RETURN: u8 = 2;
const ERROR: u8 = 3;

// Header fields.
const PATH: u8 = 1;
const INTERFACE: u8 = 2;
const MEMBER: u8 = 3;
const ERROR_NAME: u8 = 4;
const SIGNATURE: u8 = 8;

/// systemd's reply to a method call, without its return value.
type Reply = Result<(), MethodError>;

#[derive(Debug, PartialEq, Eq)]
struct MethodError {
    name: String,
    message: String,
}

/// Starts the slice, or updates it if it exists.
pub(super) async fn ensure(unit: &str, limits: &Limits, v2: bool) -> io::Result<()> {
    let properties = |list: &mut Encoder| encode_properties(list, limits, v2);
    let mut start = Encoder::default();
    start.string(unit).string("replace").array(properties).array(|_| ());
    match call("StartTransientUnit", "ssa(sv)a(sa(sv))", &start).await? {
        Err(error) if error.name.ends_with(".UnitExists") => {
            let (mut change, until_reboot) = (Encoder::default(), 1);
            change.string(unit).u32(until_reboot).array(properties);
            call("SetUnitProperties", "sba(sv)", &change).await?
        }
        reply => reply,
    }
    .map_err(|error| refused(unit, error))
}

/// Also stops the units within it.
pub(super) async fn stop(unit: &str) -> io::Result<()> {
    match call("StopUnit", "ss", Encoder::default().string(unit).string("replace")).await? {
        Err(error) if !error.name.ends_with(".NoSuchUnit") => Err(refused(unit, error)),
        _ => Ok(()),
    }
}

fn refused(unit: &str, error: MethodError) -> io::Error {
    io::Error::other(format!("systemd refused {unit}: {} ({})", error.message, error.name))
}

async fn call(method: &str, signature: &str, body: &Encoder) -> io::Result<Reply> {
    let reply = tokio::time::timeout(DEADLINE, call_at(Path::new(SOCKET), method, signature, body)).await;
    reply.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
        let why = "the runtime uses the systemd cgroup driver, so mesolet must run as root on its host";
        io::Error::new(error.kind(), format!("cannot call systemd at {SOCKET}: {error}; {why}"))
    })
}

/// Encodes the limits as unit properties, `a(sv)`.
fn encode_properties(list: &mut Encoder, limits: &Limits, v2: bool) {
    // systemd keeps a quota in whole percent; rounding down would put the pod below its containers.
    let percent = limits.quota.map(|quota| quota.quota_micros.saturating_mul(100).div_ceil(quota.period_micros));
    let mut numbers = vec![
        if v2 { ("CPUWeight", limits.weight) } else { ("CPUShares", limits.shares) },
        ("CPUQuotaPerSecUSec", percent.map_or(INFINITY, |percent| percent.saturating_mul(10_000))),
        (if v2 { "MemoryMax" } else { "MemoryLimit" }, limits.memory.map_or(INFINITY, |bytes| bytes.0)),
        ("TasksMax", limits.processes.unwrap_or(INFINITY)),
    ];
    numbers.extend(v2.then_some(("MemorySwapMax", 0)));
    // Unknown to systemd before 242, so sent only when it matters.
    let period = limits.quota.map(|quota| quota.period_micros).filter(|period| *period != DEFAULT_PERIOD_MICROS);
    numbers.extend(period.map(|period| ("CPUQuotaPeriodUSec", period)));
    for name in ["MemoryAccounting", "TasksAccounting"] {
        list.align(8).string(name).signature("b").u32(1);
    }
    for (name, value) in numbers {
        list.align(8).string(name).signature("t").align(8).bytes(&value.to_ne_bytes());
    }
}

/// Calls a method of systemd's `Manager`, on a connection of its own.
async fn call_at(socket: &Path, method: &str, signature: &str, body: &Encoder) -> io::Result<Reply> {
    let mut socket = BufReader::new(UnixStream::connect(socket).await?);
    let user = hex::encode(nix::unistd::geteuid().to_string());
    socket.write_all(format!("\0AUTH EXTERNAL {user}\r\nBEGIN\r\n").as_bytes()).await?;
    let mut greeting = String::new();
    (&mut socket).take(256).read_line(&mut greeting).await?;
    if !greeting.starts_with("OK ") {
        return Err(io::Error::other(format!("it answered {greeting:?}")));
    }
    socket.write_all(&request(method, signature, body)).await?;
    loop {
        let mut fixed = [0; 16];
        socket.read_exact(&mut fixed).await?;
        let (body, fields) = (length_at(&fixed, 4), length_at(&fixed, 12).next_multiple_of(8));
        if body.saturating_add(fields) > MAX_MESSAGE_BYTES {
            return Err(io::Error::other("its message is too long"));
        }
        let mut rest = vec![0; fields + body];
        socket.read_exact(&mut rest).await?;
        match fixed[1] {
            METHOD_RETURN => return Ok(Ok(())),
            ERROR => return Ok(Err(parse_error(&rest[..fields], &rest[fields..]))),
            // The private socket receives all of systemd's signals.
            _ => {}
        }
    }
}

fn request(method: &str, signature: &str, body: &Encoder) -> Vec<u8> {
    // After the type come the flags and the protocol version, then the body's length and a serial number.
    let byte_order = if cfg!(target_endian = "little") { b'l' } else { b'B' };
    let mut message = Encoder(vec![byte_order, METHOD_CALL, 0, 1]);
    message.u32(body.0.len() as u32).u32(1).array(|fields| {
        fields.field(PATH, "o").string("/org/freedesktop/systemd1");
        fields.field(INTERFACE, "s").string("org.freedesktop.systemd1.Manager");
        fields.field(MEMBER, "s").string(method);
        fields.field(SIGNATURE, "g").signature(signature);
    });
    message.align(8).0.extend(&body.0);
    message.0
}

fn parse_error(fields: &[u8], body: &[u8]) -> MethodError {
    let string = |bytes: &[u8]| {
        let text = bytes.get(4..).and_then(|text| text.get(..length_at(bytes, 0)));
        String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
    };
    let name = (0..fields.len()).step_by(8).find_map(|at| fields[at..].strip_prefix(&[ERROR_NAME, 1, b's', 0]));
    MethodError { name: string(name.unwrap_or_default()), message: string(body) }
}

/// systemd writes in the machine's own byte order.
fn length_at(bytes: &[u8], at: usize) -> usize {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |word| u32::from_ne_bytes(*word) as usize)
}

/// D-Bus's encoding, in which every value is aligned to its size.
#[derive(Default)]
struct Encoder(Vec<u8>);

impl Encoder {
    fn align(&mut self, to: usize) -> &mut Self {
        self.0.resize(self.0.len().next_multiple_of(to), 0);
        self
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.align(4).bytes(&value.to_ne_bytes())
    }

    fn string(&mut self, text: &str) -> &mut Self {
        self.u32(text.len() as u32).bytes(text.as_bytes()).bytes(&[0])
    }

    fn signature(&mut self, text: &str) -> &mut Self {
        self.bytes(&[text.len() as u8]).bytes(text.as_bytes()).bytes(&[0])
    }

    fn field(&mut self, code: u8, signature: &str) -> &mut Self {
        self.align(8).bytes(&[code]).signature(signature)
    }

    /// An array of structures.
    fn array(&mut self, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let after_length = self.u32(0).0.len();
        let start = self.align(8).0.len();
        fill(self);
        let length = (self.0.len() - start) as u32;
        self.0[after_length - 4..after_length].copy_from_slice(&length.to_ne_bytes());
        self
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixListener;

    use super::*;

    const SIGNAL: u8 = 4;
    const SENDER: u8 = 7;

    /// A message as systemd sends it on its private socket.
    fn message(kind: u8, error_name: Option<&str>, text: &str) -> Vec<u8> {
        let (mut message, mut body) = (Encoder(vec![b'l', kind, 1, 1]), Encoder::default());
        message.u32(body.string(text).0.len() as u32).u32(1).array(|fields| {
            fields.field(SENDER, "s").string("org.freedesktop.systemd1");
            if let Some(name) = error_name {
                fields.field(ERROR_NAME, "s").string(name);
            }
        });
        message.align(8).bytes(&body.0);
        message.0
    }

    async fn call_with_replies(replies: &[Vec<u8>]) -> Result<(), MethodError> {
        let dir = tempfile::tempdir().unwrap();
        let (path, body) = (dir.path().join("private"), Encoder::default());
        let listener = UnixListener::bind(&path).unwrap();
        let server = async {
            let (mut client, _) = listener.accept().await.unwrap();
            client.write_all(&[b"OK 0\r\n", &replies.concat()[..]].concat()).await.unwrap();
            client
        };
        tokio::join!(call_at(&path, "StopUnit", "", &body), server).0.unwrap()
    }

    #[tokio::test]
    async fn signals_before_the_reply_are_skipped() {
        let replies = [message(SIGNAL, None, "a.slice"), message(METHOD_RETURN, None, "/job/1")];
        assert_eq!(call_with_replies(&replies).await, Ok(()));
    }

    #[tokio::test]
    async fn an_error_reply_has_its_name_and_message() {
        let (name, text) = ("org.freedesktop.systemd1.UnitExists", "Unit a.slice already exists.");
        let expected = MethodError { name: name.into(), message: text.into() };
        assert_eq!(call_with_replies(&[message(ERROR, Some(name), text)]).await, Err(expected));
    }

    #[test]
    fn a_truncated_error_has_an_empty_name_and_message() {
        let (mut fields, mut body) = (Encoder::default(), Encoder::default());
        fields.field(5, "u").u32(1).field(ERROR_NAME, "s").string("org.freedesktop.systemd1.UnitExists");
        body.string("Unit a.slice already exists.");
        let error = parse_error(&fields.0[..20], &body.0[..2]);
        assert_eq!((error.name.as_str(), error.message.as_str()), ("", ""));
    }

    #[test]
    fn an_error_names_the_unit_and_gives_systemds_message() {
        let (name, message) = ("org.freedesktop.systemd1.UnitExists".into(), "Unit a.slice already exists.".into());
        assert_eq!(
            refused("a.slice", MethodError { name, message }).to_string(),
            "systemd refused a.slice: Unit a.slice already exists. (org.freedesktop.systemd1.UnitExists)"
        );
    }
}
