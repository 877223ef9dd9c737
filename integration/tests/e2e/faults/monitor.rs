//! Background threads that send requests to each agent's NodePort, and watch the cgroups for a pod that runs twice.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use super::workload::SERVICE_PORTS;

const PERIOD: Duration = Duration::from_millis(200);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const ADDRESSES: [&str; 2] = ["10.201.0.2", "10.201.0.3"];

#[derive(Clone, Debug, Default)]
pub(super) struct Requests {
    pub(super) served: usize,
    pub(super) failed: usize,
    pub(super) last_error: String,
}

/// Its threads end when it is dropped.
pub(super) struct Monitor {
    cgroups: [PathBuf; 2],
    requests: [Arc<Mutex<Requests>>; 2],
    duplicates: Arc<Mutex<BTreeSet<String>>>,
}

/// A pod's cgroup.
pub(super) struct PodCgroup {
    pub(super) uid: String,
    /// A process of each container or sandbox that has any.
    pub(super) pids: Vec<String>,
}

impl Monitor {
    /// `roots` has each agent's cgroup root.
    pub(super) fn start(roots: [String; 2]) -> Self {
        let hierarchy = Some("/sys/fs/cgroup/memory").filter(|v1| Path::new(v1).exists()).unwrap_or("/sys/fs/cgroup");
        let cgroups = roots.map(|root| PathBuf::from(format!("{hierarchy}{root}")));
        let monitor = Self { cgroups: cgroups.clone(), requests: Default::default(), duplicates: Arc::default() };
        for ((requests, address), port) in monitor.requests.iter().zip(ADDRESSES).zip(SERVICE_PORTS) {
            repeat(requests, move |requests| {
                let answer = fetch(&format!("{address}:{port}"));
                let mut requests = requests.lock().unwrap();
                match answer {
                    Ok(_) => requests.served += 1,
                    Err(error) => (requests.failed, requests.last_error) = (requests.failed + 1, error.to_string()),
                }
            });
        }
        repeat(&monitor.duplicates, move |duplicates| {
            // Scan twice: a single scan can see both an old pod and the one that has just replaced it.
            let first = duplicated_names(&cgroups);
            if !first.is_empty() {
                duplicates.lock().unwrap().extend(first.intersection(&duplicated_names(&cgroups)).cloned());
            }
        });
        monitor
    }

    /// The counts for each agent, since the last call.
    pub(super) fn take_requests(&self) -> [Requests; 2] {
        self.requests.each_ref().map(|requests| std::mem::take(&mut *requests.lock().unwrap()))
    }

    /// The names that have ever had two containers running at once.
    pub(super) fn duplicates(&self) -> BTreeSet<String> {
        self.duplicates.lock().unwrap().clone()
    }

    pub(super) fn pod_cgroups(&self, agent: usize) -> Vec<PodCgroup> {
        pod_cgroups(&self.cgroups[agent])
    }
}

fn repeat<T: Send + Sync + 'static>(owner: &Arc<T>, step: impl Fn(&T) + Send + 'static) {
    let owner = Arc::downgrade(owner);
    thread::spawn(move || {
        while owner.upgrade().map(|owner| step(&owner)).is_some() {
            thread::sleep(PERIOD);
        }
    });
}

/// The whole response, which ends with the pod's annotation `mark`.
pub(super) fn fetch(address: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect_timeout(&address.parse().unwrap(), REQUEST_TIMEOUT)?;
    stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    stream.write_all(b"GET /mark HTTP/1.0\r\n\r\n")?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    if answer.starts_with("HTTP/1.1 200") { Ok(answer) } else { Err(io::Error::other(format!("{answer:?}"))) }
}

fn folders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir())).map(|entry| entry.path())
}

fn pod_cgroups(cgroup: &Path) -> Vec<PodCgroup> {
    let Some(uid) = cgroup.file_name().and_then(|name| name.to_str()?.strip_prefix("pod")) else {
        return folders(cgroup).flat_map(|below| pod_cgroups(&below)).collect();
    };
    let first_process =
        |container: PathBuf| fs::read_to_string(container.join("cgroup.procs")).ok()?.lines().next().map(str::to_owned);
    vec![PodCgroup { uid: uid.to_owned(), pids: folders(cgroup).filter_map(first_process).collect() }]
}

/// The values of `NAME` that more than one running container has. A sandbox has no such variable.
fn duplicated_names(cgroups: &[PathBuf]) -> BTreeSet<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    for pid in cgroups.iter().flat_map(|root| pod_cgroups(root)).flat_map(|pod| pod.pids) {
        let environment = fs::read_to_string(format!("/proc/{pid}/environ")).unwrap_or_default();
        if let Some(name) = environment.split('\0').find_map(|variable| variable.strip_prefix("NAME=")) {
            *counts.entry(name.to_owned()).or_default() += 1;
        }
    }
    counts.into_iter().filter(|(_, count)| *count > 1).map(|(name, _)| name).collect()
}
