//! The pods' cgroups, read from the kernel. `make test-cgroup-v2` runs this module on v2, with both drivers.

use std::fs;
use std::path::{Path, PathBuf};

use mesolet_integration::{Container, Kubelet, Machine, Signal, on_both_runtimes, pod, uses_systemd, wait_for};
use serde_json::json;

on_both_runtimes!(
    cgroups_follow_each_pods_resources_and_qos_class,
    contain_pods_limits_memory_and_processes,
    memory_limits_are_enforced_without_swap,
    at_the_ceiling_the_pod_furthest_over_its_request_is_evicted,
    under_mesos_the_pods_cgroup_follows_the_allocation_and_goes_with_the_executor,
);

const MIB: u64 = 1 << 20;

fn is_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// Relative to the mount point of a hierarchy.
#[derive(Debug, PartialEq)]
struct Cgroup(PathBuf);

impl Cgroup {
    fn of(container: &Container) -> Self {
        let table = fs::read_to_string(format!("/proc/{}/cgroup", container.pid)).unwrap();
        let path = table.lines().find_map(|line| line.split_once(if is_v2() { "0::/" } else { ":memory:/" }));
        Self(path.unwrap().1.into())
    }

    fn parent(&self) -> Self {
        Self(self.0.parent().unwrap().to_owned())
    }

    fn name(&self) -> &str {
        self.0.file_name().unwrap().to_str().unwrap()
    }

    fn read(&self, v1: &str, v2: &str) -> String {
        let (controller, file) = if is_v2() { ("", v2) } else { (v1.split('.').next().unwrap(), v1) };
        let path = Path::new("/sys/fs/cgroup").join(controller).join(&self.0).join(file);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path:?}: {error}")).trim().to_owned()
    }

    /// `None` for no limit.
    fn memory(&self) -> Option<u64> {
        self.read("memory.limit_in_bytes", "memory.max").parse().ok().filter(|bytes| *bytes < 1 << 62)
    }

    /// In microseconds, with its period.
    fn quota(&self) -> Option<(u64, u64)> {
        let (quota, period) = (self.read("cpu.cfs_quota_us", "cpu.max"), self.read("cpu.cfs_period_us", "cpu.max"));
        Some((quota.split(' ').next()?.parse().ok()?, period.rsplit(' ').next()?.parse().ok()?))
    }

    #[track_caller]
    fn wait_for_weight(&self, v1_shares: u64, v2_weight: u64) {
        let wanted = if is_v2() { v2_weight } else { v1_shares }.to_string();
        wait_for(&format!("{self:?} to weigh {wanted}"), || {
            let found = self.read("cpu.shares", "cpu.weight");
            if found == wanted { Ok(()) } else { Err(found) }
        });
    }
}

fn oom_score(container: &Container) -> i32 {
    fs::read_to_string(format!("/proc/{}/oom_score_adj", container.pid)).unwrap().trim().parse().unwrap()
}

/// The virtual machine of `make test-cgroup-v2` has huge pages. On a machine without, the pod must be rejected.
fn check_huge_pages(machine: &Machine, kubelet: &Kubelet<'_>) {
    let container = json!({
        "resources": {"limits": {"memory": "64Mi", "hugepages-2Mi": "4Mi"}},
        "volumeMounts": [{"name": "v", "mountPath": "/v"}],
    });
    kubelet.add(
        "huge",
        json!({"containers": [container], "volumes": [{"name": "v", "emptyDir": {"medium": "HugePages"}}]}),
    );
    if fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages").unwrap().trim() == "0" {
        kubelet.wait_for_status("huge", "/reason", "OutOfhugepages-2Mi");
        return kubelet.remove("huge");
    }
    kubelet.wait_for_status("huge", "/phase", "Running");
    let huge = machine.wait_for_container("huge-node1", "main");
    let limit = |container| Cgroup::of(container).parent().read("hugetlb.2MB.limit_in_bytes", "hugetlb.2MB.max");
    let other = machine.wait_for_container("unlimited-node1", "main");
    assert_eq!([limit(&huge), limit(&other)], [(4 * MIB).to_string(), "0".to_owned()]);
    machine.exec(&huge, "fallocate -l 4194304 /v/a && ! fallocate -l 2097152 /v/b").success();
    kubelet.remove("huge");
}

fn cgroups_follow_each_pods_resources_and_qos_class(machine: &Machine) {
    let flags = ["--pods-memory-ceiling=512Mi", "--cpu-cfs-quota-period=50ms", "--pod-max-pids=200"];
    let kubelet = machine.start_kubelet(&flags);
    let exact = json!({"limits": {"cpu": "500m", "memory": "64Mi"}});
    kubelet
        .add("guaranteed", json!({"containers": [{"resources": exact}], "overhead": {"cpu": "100m", "memory": "8Mi"}}));
    let whole = json!({"requests": {"cpu": "250m", "memory": "32Mi"}, "limits": {"memory": "96Mi"}});
    kubelet.add("burst", json!({"containers": [{}], "resources": whole}));
    kubelet.add("unlimited", json!({"containers": [{}]}));
    let [guaranteed, burst, unlimited] = ["guaranteed", "burst", "unlimited"].map(|name| {
        kubelet.wait_for_status(name, "/phase", "Running");
        machine.wait_for_container(&format!("{name}-node1"), "main")
    });
    machine.check("the OOM score follows the QoS class", || {
        assert!([-997, 0].contains(&oom_score(&guaranteed)), "{}", oom_score(&guaranteed));
        assert!((900..1000).contains(&oom_score(&burst)), "{}", oom_score(&burst));
        assert_eq!(oom_score(&unlimited), 1000);
    });
    if uses_systemd() {
        // A reload makes systemd rewrite every cgroup from its unit's properties.
        machine.output(machine.command("systemctl").arg("daemon-reload")).success();
    }

    let [guaranteed, burst, unlimited] = [&guaranteed, &burst, &unlimited].map(Cgroup::of);
    machine.check("a container's cgroup has its limits", || {
        assert_eq!((guaranteed.memory(), guaranteed.quota()), (Some(64 * MIB), Some((25_000, 50_000))));
    });
    let [guaranteed, burst, unlimited] = [guaranteed, burst, unlimited].map(|container| container.parent());
    machine.check("a pod's cgroup has its limits, with the overhead", || {
        assert_eq!((guaranteed.memory(), guaranteed.quota()), (Some(72 * MIB), Some((30_000, 50_000))));
        assert_eq!((burst.memory(), burst.quota()), (Some(96 * MIB), None));
        assert_eq!((unlimited.memory(), unlimited.read("pids.max", "pids.max").as_str()), (None, "200"));
    });
    machine.check("a pod's weight follows its CPU request", || {
        guaranteed.wait_for_weight(614, 24);
        burst.wait_for_weight(256, 10);
        unlimited.wait_for_weight(2, 1);
    });

    machine.check("a pod gets the huge pages that it requests, and no others", || check_huge_pages(machine, &kubelet));

    let (tree, burstable, best_effort) = (guaranteed.parent(), burst.parent(), unlimited.parent());
    machine.check("each QoS class has a cgroup below the pods' root", || {
        assert_eq!([&burstable.parent(), &best_effort.parent()], [&tree, &tree]);
        assert!(burstable.name().contains("burstable") && best_effort.name().contains("besteffort"));
        assert_eq!(tree.name().ends_with(".slice"), uses_systemd(), "{tree:?}");
    });
    machine.check("the pods' root has the memory ceiling", || {
        assert_eq!(tree.memory(), Some(512 * MIB));
    });
    machine.check("a class's weight is the sum of its pods'", || {
        burstable.wait_for_weight(256, 10);
        best_effort.wait_for_weight(2, 1);
    });

    machine.step("a removed pod loses its cgroup, and its class loses the weight");
    let is_left = |pod: &Cgroup| machine.cgroups().iter().any(|dir| dir.ends_with(&pod.0));
    kubelet.remove("burst");
    assert_eq!((is_left(&burst), is_left(&guaranteed)), (false, true));
    burstable.wait_for_weight(2, 1);
}

fn contain_pods_limits_memory_and_processes(machine: &Machine) {
    let flags = ["--contain-pods", "--cpu-cfs-quota=false", "--pod-max-pids=40", "--contain-memory=48Mi"];
    let kubelet = machine.start_kubelet(&flags);
    let hog = "until [ -e /tmp/go ]; do sleep 0.1; done; exec dd if=/dev/zero of=/dev/null bs=200M count=1";
    let requests = json!({"requests": {"cpu": "100m", "memory": "32Mi"}});
    kubelet.add("hog", json!({"restartPolicy": "Never", "containers": [{"sh": hog, "resources": requests}]}));
    let forks = "sh -c 'for i in $(seq 60); do sleep 3600 & done' 2>/dev/termination-log; exit 3";
    kubelet.add("forks", json!({"restartPolicy": "Never", "containers": [{"sh": forks}]}));
    kubelet.add("no-requests", json!({"containers": [{}]}));

    machine.check("a pod with no requests gets the default memory limit", || {
        let no_requests = Cgroup::of(&machine.wait_for_container("no-requests-node1", "main"));
        assert_eq!(no_requests.parent().memory(), Some(48 * MIB));
    });
    machine.check("a container is killed when it exceeds its memory request", || {
        let hog = machine.wait_for_container("hog-node1", "main");
        let cgroup = Cgroup::of(&hog);
        assert_eq!((cgroup.memory(), cgroup.quota(), cgroup.parent().quota()), (Some(32 * MIB), None, None));
        fs::write(format!("/proc/{}/root/tmp/go", hog.pid), "").unwrap();
        kubelet.wait_for_status("hog", "/containerStatuses/0/state/terminated/reason", "OOMKilled");
    });

    machine.check("a pod cannot exceed the limit on processes", || {
        let forks = kubelet.wait_for_status("forks", "/phase", "Failed");
        let end = &forks["status"]["containerStatuses"][0]["state"]["terminated"];
        assert!(end["message"].as_str().is_some_and(|message| message.contains("can't fork")), "{end}");
    });
}

fn memory_limits_are_enforced_without_swap(machine: &Machine) {
    let kubelet = machine.start_kubelet(&["--pods-memory-ceiling=512Mi", "--sync-frequency=2s"]);
    let limited = json!({"limits": {"memory": "32Mi"}});
    let hog = "dd if=/dev/zero of=/dev/null bs=200M count=1; echo survived >/dev/termination-log";
    let containers = json!([{"resources": limited}, {"name": "hog", "sh": hog, "resources": limited}]);
    kubelet.add("p", json!({"restartPolicy": "Never", "containers": containers}));
    machine.check("an OOM kill ends the whole container on v2, and one process on v1", || {
        let code = if is_v2() { 137 } else { 0 };
        let status = kubelet.wait_for_status("p", "/containerStatuses/0/state/terminated/exitCode", code);
        let end = &status["status"]["containerStatuses"][0]["state"]["terminated"];
        // v1 has no way to kill a whole cgroup, upstream either.
        assert_eq!(end["message"].as_str(), (!is_v2()).then_some("survived\n"), "{end}");
    });

    let container = Cgroup::of(&machine.wait_for_container("p-node1", "main"));
    let (pod, tree) = (container.parent(), container.parent().parent().parent());
    machine.check("no cgroup may swap", || {
        let assert_no_swap = || {
            for (cgroup, memory) in [(&container, 32 * MIB), (&pod, 64 * MIB), (&tree, 512 * MIB)] {
                let wanted = if is_v2() { 0 } else { memory }.to_string();
                wait_for(&format!("{cgroup:?} to have no swap"), || {
                    cgroup.read("memory.memsw.limit_in_bytes", "memory.swap.max") == wanted
                });
            }
        };
        assert_no_swap();
        if uses_systemd() {
            machine.output(machine.command("systemctl").arg("daemon-reload")).success();
            assert_no_swap();
        }
    });
    machine.check("on v2 the OOM group is the container, and not the pod", || {
        if is_v2() {
            wait_for("the container to be one group", || container.read("", "memory.oom.group") == "1");
            assert_eq!(pod.read("", "memory.oom.group"), "0");
        }
    });

    machine.step("a restarted kubelet raises the memory ceiling");
    drop(kubelet);
    let _kubelet = machine.start_kubelet(&["--pods-memory-ceiling=600Mi"]);
    wait_for("the ceiling to rise", || tree.memory() == Some(600 * MIB));
}

fn at_the_ceiling_the_pod_furthest_over_its_request_is_evicted(machine: &Machine) {
    let kubelet =
        machine.start_kubelet(&["--pods-memory-ceiling=300Mi", "--eviction-hard=allocatableMemory.available<160Mi"]);
    // `dd` keeps its buffer for as long as no one reads the pipe.
    let holding = |mebibytes: u32, request: &str| {
        let script = format!(
            "until [ -e /tmp/go ]; do sleep 0.2; done; dd if=/dev/zero bs={mebibytes}M count=1 | {{ head -c1; touch /tmp/full; sleep 3600; }}"
        );
        json!({"containers": [{"sh": script, "resources": {"requests": {"memory": request}}}]})
    };
    // An eviction names only containers that the kubelet has seen running.
    let start = |name: &str, spec| {
        kubelet.add(name, spec);
        kubelet.wait_for_status(name, "/phase", "Running");
        let tmp = format!("/proc/{}/root/tmp", machine.wait_for_container(&format!("{name}-node1"), "main").pid);
        std::fs::write(format!("{tmp}/go"), "").unwrap();
        tmp
    };
    for (name, spec) in [("largest", holding(80, "100Mi")), ("slightly-over", holding(20, "16Mi"))] {
        let tmp = start(name, spec);
        wait_for("its memory to be taken", || Path::new(&tmp).join("full").exists());
    }
    start("far-over", holding(60, "1Mi"));

    machine.step("the pod furthest over its request is evicted");
    let status = &kubelet.wait_for_status("far-over", "/phase", "Failed")["status"];
    let message = status["message"].as_str().unwrap();
    assert_eq!(status["reason"], "Evicted");
    assert!(message.starts_with("The node was low on resource: memory. Threshold quantity: 160Mi, "), "{message}");
    assert!(message.contains("Container main was using ") && message.contains("request is 1Mi"), "{message}");
    assert!(status["conditions"].as_array().unwrap().iter().any(|it| it["type"] == "DisruptionTarget"), "{status}");

    machine.step("a new pod is refused, and the others keep running");
    kubelet.add("late", json!({"containers": [{}]}));
    kubelet.wait_for_event("late", "Warning Evicted: The node had condition: [MemoryPressure].");
    for name in ["largest", "slightly-over"] {
        assert_eq!(kubelet.pod(name).unwrap()["status"]["phase"], "Running");
    }
}

fn under_mesos_the_pods_cgroup_follows_the_allocation_and_goes_with_the_executor(machine: &Machine) {
    let mesos = machine.start_mesos(&["--resources", "cpus:4;mem:700"]);
    let manifest = pod("share", json!({"containers": [{"resources": {"requests": {"cpu": "3"}}}]}));
    let run = machine.spawn_run(&manifest.to_string(), &["--master", mesos.master()]);
    let container = machine.wait_for_container("share", "main");
    let tree = Cgroup::of(&container).parent().parent().parent();
    machine.check("the pods' root has the weight and memory of the Mesos allocation", || {
        tree.wait_for_weight(3 * 1024, 3 * 100);
        assert!((500 * MIB..700 * MIB).contains(&tree.memory().unwrap()), "{:?}", tree.memory());
    });

    machine.step("the cgroups go with the executor");
    machine.processes().iter().find(|process| process.is_supervisor()).unwrap().signal(Signal::SIGKILL);
    run.wait();
    machine.assert_clean();
    if uses_systemd() {
        let mut units = machine.command("systemctl");
        units.args(["list-units", "--no-legend", &tree.name().replace(".slice", "*")]);
        wait_for("systemd to forget the slices", || machine.output(&mut units).success().stdout.is_empty());
    }
}
