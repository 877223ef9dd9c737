//! Operating the scheduler: standbys, the operator's port, finding the master, maintenance, restarts and teardown.

mod cluster;
mod election;
mod files;
mod restart;
mod zookeeper;

use mesolet_integration::{Machine, Process, http};

/// A scheduler whose `--listen` is `127.0.0.1:PORT`.
struct Scheduler {
    address: String,
    process: Process,
}

impl Scheduler {
    fn start(machine: &Machine, port: u16, flags: &[&str]) -> Self {
        let address = format!("127.0.0.1:{port}");
        let process = machine.spawn(machine.mesolet(&["scheduler", "--listen", &address]).args(flags));
        process.wait_until("its port", || http::get(&address, "/healthz").is_ok());
        Self { address, process }
    }

    fn get(&self, path: &str) -> http::Reply {
        http::get(&self.address, path).unwrap()
    }

    #[track_caller]
    fn wait_until_ready(&self) {
        self.process.wait_until("readiness", || self.get("/readyz").status == 200);
    }

    #[track_caller]
    fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").text();
        let line = text.lines().find_map(|line| line.strip_prefix(&format!("mesolet_scheduler_{name} ")));
        line.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
    }
}
