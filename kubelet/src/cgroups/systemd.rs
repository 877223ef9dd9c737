//! Slices. systemd resets the files of any slice whose limits it was not told, so they go through it.
//!
//! Three calls need little of D-Bus. They use systemd's private socket, which is there with no bus daemon.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::limits::Limits;

const SOCKET: &str = "/run/systemd/private";
const DEADLINE: Duration = Duration::from_secs(30);
const LONGEST_MESSAGE: usize = 1 << 20;
const INFINITY: u64 = u64::MAX;
const DEFAULT_PERIOD_MICROS: u64 = 100_000;

/// Starts the slice, or changes it if it is there.
pub(super) async fn ensure(unit: &str, limits: &Limits, v2: bool) -> io::Result<()> {
    let mut start = Wire::default();
    start.string(unit).string("replace").properties(limits, v2).array(|_| ());
    match call("StartTransientUnit", "ssa(sv)a(sa(sv))", &start).await? {
        Err(refusal) if refusal.name.ends_with(".UnitExists") => {
            let (mut change, until_reboot) = (Wire::default(), 1);
            change.string(unit).u32(until_reboot).properties(limits, v2);
            call("SetUnitProperties", "sba(sv)", &change).await?
        }
        answer => answer,
    }
    .map_err(|refusal| refusal.about(unit))
}

/// Also stops the units within it.
pub(super) async fn stop(unit: &str) -> io::Result<()> {
    match call("StopUnit", "ss", Wire::default().string(unit).string("replace")).await? {
        Err(refusal) if !refusal.name.ends_with(".NoSuchUnit") => Err(refusal.about(unit)),
        _ => Ok(()),
    }
}

struct Refused {
    name: String,
    message: String,
}

impl Refused {
    fn about(self, unit: &str) -> io::Error {
        io::Error::other(format!("systemd refused {unit}: {} ({})", self.message, self.name))
    }
}

async fn call(method: &str, signature: &str, body: &Wire) -> io::Result<Result<(), Refused>> {
    let exchange = async {
        let mut socket = BufReader::new(UnixStream::connect(SOCKET).await?);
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
            if body.saturating_add(fields) > LONGEST_MESSAGE {
                return Err(io::Error::other("its message is too long"));
            }
            let mut rest = vec![0; fields + body];
            socket.read_exact(&mut rest).await?;
            // A method's return, an error, or else a signal, of which this socket gets all.
            match fixed[1] {
                2 => return Ok(Ok(())),
                3 => return Ok(Err(refusal(&rest[..fields], &rest[fields..]))),
                _ => {}
            }
        }
    };
    tokio::time::timeout(DEADLINE, exchange).await.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
        let why = "the runtime uses the systemd cgroup driver, so mesolet must run as root on its host";
        io::Error::new(error.kind(), format!("cannot call systemd at {SOCKET}: {error}; {why}"))
    })
}

fn request(method: &str, signature: &str, body: &Wire) -> Vec<u8> {
    // Byte order, "method call", flags, protocol version; then the body's length and a serial number.
    let mut message = Wire(vec![if cfg!(target_endian = "little") { b'l' } else { b'B' }, 1, 0, 1]);
    message.u32(body.0.len() as u32).u32(1).array(|fields| {
        fields.field(1, "o").string("/org/freedesktop/systemd1");
        fields.field(2, "s").string("org.freedesktop.systemd1.Manager");
        fields.field(3, "s").string(method);
        fields.field(8, "g").signature(signature);
    });
    message.align(8).0.extend(&body.0);
    message.0
}

fn refusal(fields: &[u8], body: &[u8]) -> Refused {
    let string = |bytes: &[u8]| {
        let text = bytes.get(4..).and_then(|text| text.get(..length_at(bytes, 0)));
        String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
    };
    let name = (0..fields.len()).step_by(8).find_map(|at| fields[at..].strip_prefix(b"\x04\x01s\0"));
    Refused { name: string(name.unwrap_or_default()), message: string(body) }
}

/// systemd writes in the machine's own byte order.
fn length_at(bytes: &[u8], at: usize) -> usize {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |word| u32::from_ne_bytes(*word) as usize)
}

/// D-Bus's encoding, in which every value is aligned to its size.
#[derive(Default)]
struct Wire(Vec<u8>);

impl Wire {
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

    fn properties(&mut self, limits: &Limits, v2: bool) -> &mut Self {
        // systemd keeps a quota in whole percent; rounding down would put the pod below its containers.
        let per_second = limits
            .quota
            .map(|quota| quota.quota_micros.saturating_mul(100).div_ceil(quota.period_micros).saturating_mul(10_000));
        let mut numbers = vec![
            if v2 { ("CPUWeight", limits.weight) } else { ("CPUShares", limits.shares) },
            ("CPUQuotaPerSecUSec", per_second.unwrap_or(INFINITY)),
            (if v2 { "MemoryMax" } else { "MemoryLimit" }, limits.memory.map_or(INFINITY, |bytes| bytes.0)),
            ("TasksMax", limits.processes.unwrap_or(INFINITY)),
        ];
        numbers.extend(v2.then_some(("MemorySwapMax", 0)));
        // Unknown to systemd before 242, so sent only when it matters.
        let period = limits.quota.map(|quota| quota.period_micros).filter(|period| *period != DEFAULT_PERIOD_MICROS);
        numbers.extend(period.map(|period| ("CPUQuotaPeriodUSec", period)));
        self.array(|list| {
            for name in ["MemoryAccounting", "TasksAccounting"] {
                list.align(8).string(name).signature("b").u32(1);
            }
            for (name, value) in numbers {
                list.align(8).string(name).signature("t").align(8).bytes(&value.to_ne_bytes());
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_gives_its_name_and_message_and_a_cut_one_gives_nothing() {
        let (mut fields, mut body) = (Wire::default(), Wire::default());
        fields.field(5, "u").u32(1).field(4, "s").string("org.freedesktop.systemd1.UnitExists");
        body.string("Unit a.slice already exists.");
        assert_eq!(
            refusal(&fields.0, &body.0).about("a.slice").to_string(),
            "systemd refused a.slice: Unit a.slice already exists. (org.freedesktop.systemd1.UnitExists)"
        );
        let cut = refusal(&fields.0[..20], &body.0[..2]);
        assert_eq!((cut.name.as_str(), cut.message.as_str()), ("", ""));
    }
}
