//! A network, mounts and a host name for one test's thread, and for all that it starts.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

use crate::settings::{search_path, uses_systemd};

pub const NODE_NAME: &str = "node1";
pub const NODE_IP: &str = "10.200.0.1";

const NONE: Option<&str> = None;

pub(crate) struct Namespaces {
    pub(crate) mounts: File,
    network: File,
    host_name: File,
    working_directory: PathBuf,
}

impl Namespaces {
    pub(crate) fn current() -> Self {
        let open = |kind| File::open(format!("/proc/thread-self/ns/{kind}")).unwrap();
        Self {
            mounts: open("mnt"),
            network: open("net"),
            host_name: open("uts"),
            working_directory: env::current_dir().unwrap(),
        }
    }

    /// Makes new namespaces, without moving the calling thread into them.
    pub(crate) fn create(directory: &Path) -> Self {
        let build = || {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS)
                .expect("end-to-end tests need root, to make namespaces");
            nix::unistd::sethostname(NODE_NAME).unwrap();
            make_mounts(directory);
            make_network();
            Self::current()
        };
        thread::scope(|scope| scope.spawn(build).join()).unwrap()
    }

    pub(crate) fn enter(&self) {
        // A thread cannot change its mounts while it shares its root with others.
        unshare(CloneFlags::CLONE_FS).unwrap();
        for namespace in [&self.mounts, &self.network, &self.host_name] {
            setns(namespace, CloneFlags::empty()).unwrap();
        }
        // This fails if the workspace is below /var/lib, which the machine hides. Only relative paths are affected.
        let _ = env::set_current_dir(&self.working_directory);
    }
}

fn make_mounts(directory: &Path) {
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
    let resolver = fs::canonicalize("/etc/resolv.conf").expect("this machine has no /etc/resolv.conf");
    let host_run = File::open("/run").unwrap();
    // In memory, where the daemons' many fsyncs cost nothing.
    for private in ["/run", "/var/lib", "/var/log"] {
        mount(Some("tmpfs"), private, Some("tmpfs"), MsFlags::empty(), Some("mode=755")).unwrap();
    }
    for name in ["systemd", "dbus"] {
        let (source, target) =
            (format!("/proc/thread-self/fd/{}/{name}", host_run.as_raw_fd()), format!("/run/{name}"));
        if uses_systemd() && Path::new(&source).exists() {
            fs::create_dir(&target).unwrap();
            mount(Some(source.as_str()), target.as_str(), NONE, MsFlags::MS_BIND, NONE).unwrap();
        }
    }
    // Nothing listens on the name server's address, so a lookup fails at once.
    for (target, text) in [
        (resolver.as_path(), format!("nameserver {NODE_IP}\n")),
        (Path::new("/etc/hosts"), format!("127.0.0.1 localhost\n{NODE_IP} {NODE_NAME}\n")),
    ] {
        if !target.exists() {
            fs::create_dir_all(target.parent().unwrap()).unwrap();
            fs::write(target, text).unwrap();
        } else {
            let source = directory.join(target.file_name().unwrap());
            fs::write(&source, text).unwrap();
            mount(Some(&source), target, NONE, MsFlags::MS_BIND, NONE).unwrap();
        }
    }
    // As under systemd. Having been private first, these mounts share nothing with the host's.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SHARED, NONE).unwrap();
}

/// The default route is how programs find the node's address. It leads to a bridge with no ports.
fn make_network() {
    let script = format!(
        "link set lo up\nlink add eth0 type bridge\naddr add {NODE_IP}/24 dev eth0\nlink set eth0 up\nroute add default dev eth0\n"
    );
    let ip = Command::new("ip").env("PATH", search_path()).args(["-batch", "-"]).stdin(Stdio::piped()).spawn();
    let mut ip = ip.expect("cannot run ip; run `make setup`");
    ip.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    assert!(ip.wait().unwrap().success(), "cannot set up the machine's network");
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
}
