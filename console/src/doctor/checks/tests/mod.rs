//! Each case breaks one property of a healthy machine or cluster, and names the one finding that must follow.

mod acls;
mod agents;

use std::collections::BTreeMap;

use mesolet_proto::client::{self, Auth, Settings};
use mesolet_proto::resources::{Resources, parse_resources};
use mesolet_runtime::PodNetworkMode::{self, Cni, Mesolet};
use mesolet_runtime::{CgroupDriver, NetworkPlugin, RuntimeCapability, RuntimeInfo, RuntimeKind};
use mesolet_scheduler::ExecutorSource;

use crate::doctor::Severity::{self, Failure, Unknown, Warning};
use crate::doctor::observed::*;
use crate::doctor::{ClusterCheck, Finding, MesosAccess, NodeCheck, PortRange, Report};

fn flags(text: &str) -> Flags {
    text.split(' ').filter_map(|it| it.split_once('=')).map(|(name, value)| (name.into(), value.into())).collect()
}

fn words(text: &str) -> Vec<String> {
    text.split(' ').map(str::to_owned).collect()
}

fn error(message: &str) -> CollectError {
    std::io::Error::other(message).into()
}

fn refusal(status: u16) -> CollectError {
    client::Error::Status { peer: "m".into(), status: status.try_into().unwrap(), body: "no".into() }.into()
}

fn agent(number: u8) -> ObservedAgent {
    let total = Resources::from(parse_resources("cpus:2;mem:1024;ports:[31000-32000]").unwrap());
    ObservedAgent {
        name: format!("agent-{number}"),
        ip: Some([10, 0, 0, number].into()),
        active: true,
        version: "1.11.0".into(),
        region: None,
        declared: Some(total.clone()),
        total,
        refuses_plain_executors: false,
        flags: Ok(flags(
            "executor_reregistration_timeout=15secs executor_registration_timeout=1mins recovery_timeout=15mins",
        )),
        skew: Some(0),
        last_launch: Some(LaunchResult::Started),
    }
}

struct NodeFixture {
    options: NodeCheck,
    observed: ObservedMachine,
}

impl NodeFixture {
    fn healthy() -> Self {
        let info = RuntimeInfo {
            kind: RuntimeKind::Cri,
            capabilities: &[],
            name: "containerd".into(),
            version: "1.7".into(),
            cgroup_driver: CgroupDriver::Systemd,
            image_dir: None,
            sandbox_image: None,
            live_restore: true,
            cni_conf_dir: "/etc/cni/net.d".into(),
            cni_bin_dirs: vec!["/opt/cni/bin".into()],
        };
        let plugins = words("bridge host-local loopback portmap");
        let observed = ObservedMachine {
            user_id: 0,
            missing_capabilities: Vec::new(),
            cgroups: ObservedCgroups { v2: false, controllers: words("cpu memory pids"), read_only: false },
            systemd: true,
            runtime: Ok(ObservedRuntime {
                info,
                process_visible: true,
                network: Ok(None),
                network_file: None,
                plugins,
            }),
            iptables: true,
            nft: true,
            firewall_error: None,
            bridge_netfilter: true,
            vxlan: true,
            has_executor: true,
            has_proxy: true,
            fetch_dial: Some(Ok(())),
            api_server_dial: Some(Ok(())),
            agent: Some(Ok(agent(1))),
            agent_tls: Some(Ok(())),
            noexec_work_dir: None,
            master_skew: Some(Ok(Some(4))),
            node_ports: "30000-30999".parse().ok(),
        };
        let (api_server, fetch_from) = (Some("https://api:6443".into()), Some("scheduler:1".into()));
        Self { options: NodeCheck { api_server, fetch_from, ..NodeCheck::default() }, observed }
    }

    fn runtime(&mut self) -> &mut ObservedRuntime {
        self.observed.runtime.as_mut().unwrap()
    }

    fn set_mode(&mut self, mode: PodNetworkMode) {
        self.options.runtime.network.pod_network = Some(mode);
    }

    fn use_cni(&mut self) {
        self.set_mode(Cni);
        self.runtime().network = Ok(Some(("n".into(), words("bridge"))));
    }

    fn use_docker(&mut self) {
        self.runtime().info.name = "docker".into();
        self.runtime().info.capabilities = &[RuntimeCapability::DefaultBridge, RuntimeCapability::CniBinDirs];
    }

    fn report(&self) -> Report {
        super::node(&self.options, &self.observed)
    }
}

struct ClusterFixture {
    options: ClusterCheck,
    observed: ObservedCluster,
}

impl ClusterFixture {
    fn healthy() -> Self {
        let auth = Some(Auth::Basic { principal: "mesolet".into(), secret: "hunter2".into() });
        let client = Ok(Settings { auth, ..Settings::default() });
        let options = ClusterCheck {
            mesos: MesosAccess { masters: "master".parse().ok(), client, agent: None, node_ports: None },
            node: NodeCheck::default(),
            framework_name: "mesolet".into(),
            framework_id: None,
            role: "web/front".into(),
            use_gpu_agents: false,
            use_remote_agents: false,
            agent_selector: Default::default(),
            executor_source: served("10.0.0.9:1"),
            kubeconfig: None,
            namespace: "kube-system".into(),
            network_features: mesolet_scheduler::NetworkFeatures::new(&Default::default(), &Default::default(), true),
            of_running_scheduler: false,
            probe: None,
        };
        let master = ObservedMaster {
            version: "1.12.0-rc1".into(),
            flags: Ok(flags("authenticate_http_frameworks=true authenticate_http_readwrite=true")),
            skew: Some(0),
            agents: vec![agent(1), agent(2)],
            excluded_agents: 0,
            region: Some("near".into()),
            authenticates_operators: Some(true),
            acl_answers: AclAnswers::new(),
        };
        let node = |n| {
            (
                format!("agent-{n}"),
                ObservedNode { made_by_mesolet: true, pod_cidr: format!("10.244.{n}.0/24").parse().ok() },
            )
        };
        let kubernetes = ObservedKubernetes {
            url: "https://api:6443".into(),
            version: "v1.34.3".into(),
            user: Some("mesolet-scheduler".into()),
            skew: Some(0),
            missing_permissions: Ok(Vec::new()),
            nodes: Ok([node(1), node(2)].into()),
            api_server_flags: Some(flags("service-node-port-range=30000+999")),
            controller_flags: None,
        };
        let host =
            ServedPrograms { static_program: true, has_fetch_address: true, proxy: Some("/p".into()), plugins: 4 };
        Self {
            options,
            observed: ObservedCluster {
                master: Some(Ok(master)),
                kubernetes: Some(Ok(kubernetes)),
                served: host,
                probe: None,
            },
        }
    }

    fn master(&mut self) -> &mut ObservedMaster {
        self.observed.master.iter_mut().flatten().next().unwrap()
    }

    fn master_flags(&mut self, text: &str) {
        self.master().flags.as_mut().unwrap().extend(flags(text));
    }

    fn agent(&mut self) -> &mut ObservedAgent {
        &mut self.master().agents[1]
    }

    fn agent_flags(&mut self, text: &str) {
        self.agent().flags.as_mut().unwrap().extend(flags(text));
    }

    fn resources(&mut self, text: &str) {
        self.agent().total = parse_resources(text).unwrap().into();
        self.agent().declared = Some(self.agent().total.clone());
    }

    fn api(&mut self) -> &mut ObservedKubernetes {
        self.observed.kubernetes.iter_mut().flatten().next().unwrap()
    }

    fn node(&mut self) -> &mut ObservedNode {
        self.api().nodes.as_mut().unwrap().get_mut("agent-2").unwrap()
    }

    fn no_nodes(&mut self, controller_flags: Option<&str>) {
        (self.api().nodes, self.api().controller_flags) = (Ok(BTreeMap::new()), controller_flags.map(flags));
    }

    fn probed(&mut self, second: Option<ProbeTask>) {
        let tasks = [("agent-1", Some(ProbeTask::Ran(Ok(Vec::new())))), ("agent-2", second)];
        let tasks = tasks.into_iter().filter_map(|(name, task)| Some((name.to_owned(), task?))).collect();
        self.observed.probe =
            Some(Ok(ProbeResults { source: "http://here:1".into(), tasks, acl_answers: AclAnswers::new() }));
    }

    fn report(&self) -> Report {
        super::cluster(&self.options, &self.observed)
    }
}

fn served(address: &str) -> ExecutorSource {
    ExecutorSource::Served { listen: address.parse().ok(), advertise: None, helpers: Vec::new() }
}

fn faults(report: Report) -> Vec<Finding> {
    assert!(report.findings.iter().all(|it| (it.status == Severity::Ok) == it.fix.is_none()), "{report:#?}");
    report.findings.into_iter().filter(|it| it.status != Severity::Ok).collect()
}

/// How to break the fixture; then the expected check, its severity, and a part of the message or the fix.
type Case<T> = (fn(&mut T), &'static str, Severity, &'static str);

fn assert_cases<T>(healthy: fn() -> T, report: fn(&T) -> Report, cases: &[Case<T>]) {
    assert_eq!(faults(report(&healthy())), []);
    for (change, check, status, text) in cases {
        let mut fixture = healthy();
        change(&mut fixture);
        let found = faults(report(&fixture));
        let fits = |it: &Finding| it.check == *check && it.status == *status && format!("{it:?}").contains(text);
        assert!(found.len() == 1 && fits(&found[0]), "expected {status:?} of {check} with {text:?}: {found:#?}");
    }
}

#[test]
#[rustfmt::skip]
fn each_fault_of_a_node_is_one_finding() {
    assert_cases(NodeFixture::healthy, NodeFixture::report, &[
        (|it| it.observed.user_id = 1000, "privileges", Failure, "as root"),
        (|it| it.observed.missing_capabilities = vec!["CAP_SYS_ADMIN"], "privileges", Failure, "CAP_SYS_ADMIN"),
        (|it| it.observed.missing_capabilities = vec!["CAP_SYS_RESOURCE"], "privileges", Warning, "OOM"),
        (|it| it.observed.cgroups.controllers = words("cpu pids"), "cgroups", Failure, "cgroup_enable=memory"),
        (|it| it.observed.cgroups.controllers = words("cpu memory"), "cgroups", Warning, "pids"),
        (|it| it.observed.cgroups.read_only = true, "cgroups", Failure, "read-only"),
        (|it| it.observed.cgroups.v2 = true, "cgroups", Warning, "Clusterd"),
        (|it| it.observed.runtime = Err(error("none answers; start one")), "runtime", Failure, "Some(\"start one\")"),
        (|it| it.runtime().info.live_restore = false, "runtime", Warning, "live-restore"),
        (|it| it.runtime().process_visible = false, "runtime", Warning, "PID namespace"),
        (|it| it.observed.systemd = false, "cgroup-driver", Failure, "SystemdCgroup = false"),
        (|it| { (it.observed.agent, it.observed.cgroups.v2) = (None, true); it.runtime().info.cgroup_driver = CgroupDriver::Cgroupfs },
            "cgroup-driver", Warning, "SystemdCgroup = true"),
        (|it| it.runtime().plugins = words("bridge loopback"), "cni", Failure, "/opt/cni/bin: host-local, portmap"),
        (|it| it.runtime().network = Ok(Some(("n".into(), words("calico")))), "cni", Failure, "calico"),
        (|it| it.runtime().network = Err(error("10.conf is broken; correct it")), "cni", Failure, "10.conf"),
        (|it| it.runtime().info.cni_bin_dirs.clear(), "cni", Unknown, "bridge"),
        (|it| it.options.cluster = false, "cni", Failure, "--pod-cidr"),
        (|it| { it.use_docker(); it.options.runtime.network.network_plugin = Some(NetworkPlugin::Runtime) },
            "cni", Warning, "other nodes"),
        (|it| it.observed.iptables = false, "cni", Failure, "iptables"),
        (|it| it.observed.bridge_netfilter = false, "cni", Failure, "br_netfilter"),
        (|it| it.observed.firewall_error = Some("nft refused".into()), "cni", Failure, "cannot be set: nft refused"),
        (|it| it.observed.nft = false, "cni", Failure, "keeping pods from Mesos, NetworkPolicies"),
        (|it| it.observed.vxlan = false, "cni", Warning, "modprobe vxlan"),
        (|it| it.runtime().network_file = Some("/d/10.conf".into()), "pod-network", Warning, "/d/10.conf"),
        (|it| { it.set_mode(Mesolet); it.runtime().network_file = Some("/d/10.conf".into()) }, "pod-network", Failure, "--pod-network cni"),
        (|it| { it.set_mode(Cni); (it.observed.nft, it.options.close_mesos) = (false, false) }, "pod-network", Warning, "no CNI configuration in /etc/cni/net.d"),
        (|it| { it.use_cni(); it.observed.bridge_netfilter = false }, "cni", Warning, "br_netfilter"),
        (|it| { it.use_cni(); (it.observed.nft, it.options.proxy_needs_nft) = (false, true) }, "cni", Failure, "--proxy-mode"),
        (|it| it.observed.fetch_dial = Some(Err(error("refused"))), "executor", Failure, "scheduler:1"),
        (|it| (it.options.executor_path, it.observed.has_executor) = (Some("/m".into()), false), "executor", Failure, "/m"),
        (|it| (it.options.proxy_path, it.observed.has_proxy) = (Some("/p".into()), false), "kube-proxy", Failure, "/p"),
        (|it| it.observed.api_server_dial = Some(Err(error("refused"))), "api-server", Failure, "--advertise-api-server"),
        (|it| it.observed.agent = Some(Err(error("no"))), "agent", Warning, "--agent"),
        (|it| it.observed.agent = Some(Err(refusal(401))), "agent", Unknown, "--agent-principal"),
        (|it| it.observed.agent_tls = Some(Err(error("is for far"))), "agent-tls", Failure, "is for far"),
        (|it| it.observed.noexec_work_dir = Some("/w".into()), "executor", Failure, "/w, is mounted noexec"),
        (|it| it.observed.node_ports = None, "node-ports", Warning, "range=30000-30999"),
        (|it| it.observed.master_skew = Some(Ok(Some(-5))), "clock", Warning, "5 s behind"),
    ]);
}

#[test]
fn a_node_on_docker_needs_no_plugin_that_the_scheduler_serves() {
    let mut node = NodeFixture::healthy();
    node.use_docker();
    node.runtime().plugins.clear();
    assert_eq!(faults(node.report()), []);
    node.options.executor_path = Some("/usr/bin/mesolet".into());
    assert_eq!(faults(node.report())[0].check, "cni");
}

#[test]
#[rustfmt::skip]
fn each_fault_of_mesos_is_one_finding() {
    assert_cases(ClusterFixture::healthy, ClusterFixture::report, &[
        (|it| it.observed.master = None, "master", Unknown, "--master"),
        (|it| it.observed.master = Some(Err(error("no"))), "master", Failure, "--master"),
        (|it| it.master().version = "1.8.1".into(), "master", Warning, "older than 1.9"),
        (|it| it.master().version = "0.28.2".into(), "master", Failure, "upgrade"),
        (|it| it.observed.master = Some(Err(refusal(401))), "credentials", Failure, "--principal"),
        (|it| it.observed.master = Some(Err(client::Error::Plaintext { peer: "m".into() }.into())), "credentials", Failure, "TLS"),
        (|it| it.options.mesos.client = Err("cannot read /s".into()), "credentials", Failure, "/s"),
        (|it| it.options.mesos.client = Ok(Settings::default()), "credentials", Failure, "--principal"),
        (|it| it.master_flags("authenticate_http_frameworks=false"), "credentials", Warning, "as root"),
        (|it| it.master().authenticates_operators = Some(false), "credentials", Unknown, "--probe"),
        (|it| it.observed.probe = Some(Err(refusal(401))), "credentials", Failure, "--secret-file"),
        (|it| it.observed.probe = Some(Err(refusal(403))), "role", Failure, "refuses a framework"),
        (|it| it.master_flags("roles=web,db"), "role", Failure, "among web,db"),
        (|it| it.master_flags("root_submissions=false"), "role", Failure, "--root_submissions"),
        (|it| it.resources("cpus(we):2;mem:1024"), "role", Warning, "[\"agent-2\"]"),
        (|it| it.resources("cpus:2;mem:1024;gpus:1"), "role", Warning, "--use-gpu-agents"),
        (|it| it.master().agents.clear(), "agent", Failure, "no agent"),
        (|it| (it.master().agents, it.master().excluded_agents) = (Vec::new(), 2), "agent", Failure, "none of the 2"),
        (|it| it.master().skew = None, "clock", Unknown, "no date"),
    ]);
}

#[test]
#[rustfmt::skip]
fn each_fault_in_getting_the_executor_is_one_finding() {
    assert_cases(ClusterFixture::healthy, ClusterFixture::report, &[
        (|it| it.options.executor_source = served("127.0.0.1:1"), "executor", Failure, "other machines"),
        (|it| it.observed.served.has_fetch_address = false, "executor", Failure, "--fetch-advertise"),
        (|it| it.observed.served.static_program = false, "executor", Warning, "dynamically"),
        (|it| it.observed.served.proxy = None, "kube-proxy", Warning, "PATH"),
        (|it| it.observed.served.plugins = 3, "cni", Warning, "/opt/cni/bin"),
        (|it| it.agent().last_launch = None, "executor", Unknown, "--probe"),
        (|it| it.agent().last_launch = Some(LaunchResult::Failed { message: "Failed to fetch".into() }), "executor", Failure, "Failed to fetch"),
        (|it| it.agent().last_launch = Some(LaunchResult::Exited), "executor", Failure, "noexec"),
        (|it| it.probed(Some(ProbeTask::NotRun("noexec; remount"))), "executor", Failure, "Some(\"remount\")"),
        (|it| it.observed.probe = Some(Err(error("no"))), "executor", Unknown, "cut short"),
        (|it| it.probed(None), "executor", Unknown, "no offer"),
        (|it| it.probed(Some(ProbeTask::Unfinished)), "executor", Failure, "in time"),
        (|it| it.probed(Some(ProbeTask::Failed("refused".into()))), "executor", Failure, "http://here:1: refused"),
        (|it| it.probed(Some(ProbeTask::Ran(Err(error("gone"))))), "runtime", Unknown, "--node"),
        (|it| {
            let mut node = NodeFixture::healthy();
            node.observed.iptables = false;
            it.probed(Some(ProbeTask::Ran(Ok(node.report().findings))));
        }, "cni", Failure, "[\"agent-2\"]"),
    ]);
}

#[test]
#[rustfmt::skip]
fn each_fault_of_kubernetes_is_one_finding() {
    assert_cases(ClusterFixture::healthy, ClusterFixture::report, &[
        (|it| (it.observed.kubernetes, it.options.mesos.node_ports) = (Some(Err(error("expired"))), "1-2".parse().ok()),
            "api-server", Failure, "expired"),
        (|it| it.api().version = "v1.32.9".into(), "api-server", Warning, "1.33 to 1.37"),
        (|it| it.api().url = "https://127.0.0.1:6443".into(), "api-server", Failure, "--advertise-api-server"),
        (|it| it.options.node.api_server = Some("http://api".into()), "api-server", Failure, "https://"),
        (|it| it.api().missing_permissions = Ok(vec!["list pods".into()]), "permissions", Failure, "mesolet-scheduler may not list pods"),
        (|it| it.api().api_server_flags = Some(Flags::new()), "node-ports", Failure, "[\"agent-1\", \"agent-2\"]"),
        (|it| it.api().api_server_flags = None, "node-ports", Warning, "its default"),
        (|it| it.options.mesos.node_ports = "31500-32767".parse().ok(), "node-ports", Failure, "range=32001-32767"),
        (|it| it.node().pod_cidr = None, "pod-cidrs", Failure, "--allocate-node-cidrs"),
        (|it| (it.node().pod_cidr, it.options.node.runtime.network.pod_network) = (None, Some(Cni)),
            "pod-cidrs", Warning, "no podCIDR"),
        (|it| it.node().pod_cidr = "10.0.0.0/24".parse().ok(), "pod-cidrs", Failure, "the agent agent-1"),
        (|it| it.node().made_by_mesolet = false, "pod-cidrs", Failure, "--hostname"),
        (|it| it.api().nodes = Err(error("forbidden")), "pod-cidrs", Unknown, "list nodes"),
        (|it| it.no_nodes(None), "pod-cidrs", Unknown, "start the scheduler"),
        (|it| it.no_nodes(Some("cluster-cidr=10.244.0.0/16")), "pod-cidrs", Failure, "no range"),
        (|it| it.no_nodes(Some("allocate-node-cidrs=true cluster-cidr=10.244.0.0/24")), "pod-cidrs", Failure, "1 ranges for 2"),
        (|it| it.api().skew = Some(-60), "clock", Warning, "API server"),
    ]);
}

#[test]
fn harmless_variations_give_no_finding() {
    let harmless: [fn(&mut ClusterFixture); 5] = [
        |it| it.resources("cpus(web):2;mem(web/front):1024"),
        |it| it.master_flags("roles=db,web/front"),
        |it| {
            it.agent_flags("containerizers=docker,mesos disallow_sharing_agent_pid_namespace=true isolation=posix/cpu")
        },
        |it| it.no_nodes(Some("allocate-node-cidrs=true cluster-cidr=10.244.0.0/24 node-cidr-mask-size=25")),
        |it| {
            (it.options.of_running_scheduler, it.observed.served.has_fetch_address, it.observed.served.proxy) =
                (true, false, None)
        },
    ];
    for change in harmless {
        let mut host = ClusterFixture::healthy();
        change(&mut host);
        assert_eq!(faults(host.report()), []);
    }
}

#[test]
fn a_range_of_ports_is_read_as_the_api_server_reads_it() {
    let read = |text: &str| text.parse::<PortRange>().map(|range| range.to_string()).ok();
    assert_eq!(["1-2", "1+2", "7"].map(read), ["1-2", "1-3", "7-7"].map(|it| Some(it.to_owned())));
    assert_eq!(["", "2-1", "65535+1", "a-b", "1-70000"].map(read), [const { None }; 5]);
}

#[test]
fn a_report_of_a_later_version_is_read() {
    let text = r#"{"version": 2, "new": 1, "findings": [{"check": "c", "status": "dire", "message": "m", "new": 1}]}"#;
    assert_eq!(serde_json::from_str::<Report>(text).unwrap().findings[0].status, Unknown);
}
