//! The upstream autoscaler, fed from the kubelets' usage statistics by an adapter that stands in for metrics-server.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use mesolet_integration::{Cluster, Machine, Runtime, pod};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

const GROUP: &str = "metrics.k8s.io/v1beta1";

#[test]
#[ignore = "make test-long"]
fn an_autoscaler_follows_real_usage_on_docker() {
    an_autoscaler_follows_real_usage(Runtime::Docker);
}

#[test]
#[ignore = "make test-long"]
fn an_autoscaler_follows_real_usage_on_cri() {
    an_autoscaler_follows_real_usage(Runtime::Cri);
}

fn an_autoscaler_follows_real_usage(runtime: Runtime) {
    let machine = Machine::without_runtime();
    let periods = ["sync-period=2s", "cpu-initialization-period=0s", "downscale-stabilization=0s"];
    let flags = periods.map(|flag| format!("--arg=kube-controller-manager=--horizontal-pod-autoscaler-{flag}"));
    let cluster = machine.start_cluster(runtime, 2, &flags.each_ref().map(String::as_str));
    let toward_the_cluster = UdpSocket::bind("0.0.0.0:0").unwrap();
    toward_the_cluster.connect(cluster.master()).unwrap();
    let listener = TcpListener::bind((toward_the_cluster.local_addr().unwrap().ip(), 0)).unwrap();
    let (address, done) = (listener.local_addr().unwrap(), AtomicBool::new(false));

    thread::scope(|scope| {
        let scenario = scope.spawn(|| {
            register(&cluster, &address.ip().to_string(), address.port());
            scales_with_the_load(&cluster);
        });
        scope.spawn(|| {
            let tls = tls();
            for stream in listener.incoming().take_while(|_| !done.load(Ordering::SeqCst)) {
                let (tls, cluster) = (tls.clone(), &cluster);
                scope.spawn(move || answer(stream.unwrap(), tls, cluster));
            }
        });
        let outcome = scenario.join();
        done.store(true, Ordering::SeqCst);
        TcpStream::connect(address).unwrap();
        outcome.unwrap();
    });
    machine.check("an executor's metrics have the time left on its certificates", || {
        let page = cluster.kubectl(&["get", "--raw", "/api/v1/nodes/agent-1/proxy/metrics"]);
        for purpose in ["client", "server"] {
            let seconds =
                super::stats::sample(&page, &[&format!("kubelet_certificate_manager_{purpose}_ttl_seconds ")]);
            assert_eq!((seconds / 86400.0).round(), 30.0);
        }
    });
}

fn scales_with_the_load(cluster: &Cluster) {
    // Only a pod with `/tmp/work` uses CPU, so the others bring the average down.
    let script = "while :; do [ -e /tmp/work ] || sleep 1; done";
    let resources = json!({"requests": {"cpu": "50m"}, "limits": {"cpu": "200m"}});
    let labels = json!({"app": "load"});
    let spec = pod("", json!({"containers": [{"sh": script, "resources": resources}]}))["spec"].take();
    cluster.apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "load"}, "spec":
        {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}}));
    cluster.kubectl(&["autoscale", "deployment/load", "--min=1", "--max=2", "--cpu=50%"]);
    cluster.wait_for_condition("hpa/load", "ScalingActive");
    cluster.wait_for_field("deployment/load", "/status/readyReplicas", 1);

    let first = cluster.list("pods")[0]["metadata"]["name"].as_str().unwrap().to_owned();
    cluster.kubectl(&["exec", &first, "--", "touch", "/tmp/work"]);
    cluster.wait_for_field("deployment/load", "/status/readyReplicas", 2);
    cluster.kubectl(&["exec", &first, "--", "rm", "/tmp/work"]);
    cluster.wait_for_field("deployment/load", "/spec/replicas", 1);
}

fn register(cluster: &Cluster, ip: &str, port: u16) {
    let own = json!({"name": "adapter", "namespace": "default", "labels": {"kubernetes.io/service-name": "adapter"}});
    let items = json!([
        {"apiVersion": "v1", "kind": "Service", "metadata": own, "spec": {"ports": [{"name": "https", "port": 443}]}},
        {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": own, "addressType": "IPv4",
            "endpoints": [{"addresses": [ip], "conditions": {"ready": true}}], "ports": [{"name": "https", "port": port}]},
        {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1beta1.metrics.k8s.io"},
            "spec": {"group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100,
                "insecureSkipTLSVerify": true, "service": {"name": "adapter", "namespace": "default"}}},
    ]);
    cluster.apply(json!({"apiVersion": "v1", "kind": "List", "items": items}));
    cluster.wait_for_condition("apiservice/v1beta1.metrics.k8s.io", "Available");
}

fn tls() -> Arc<ServerConfig> {
    mesolet_daemon::tls::install_provider();
    let made = rcgen::generate_simple_self_signed(["adapter".to_owned()]).unwrap();
    let key = PrivateKeyDer::try_from(made.signing_key.serialize_der()).unwrap();
    let provider = rustls::crypto::CryptoProvider::get_default().unwrap().clone();
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    Arc::new(builder.with_no_client_auth().with_single_cert(vec![made.cert.der().clone()], key).unwrap())
}

fn answer(stream: TcpStream, tls: Arc<ServerConfig>, cluster: &Cluster) {
    // The API server may open a connection that it never uses.
    stream.set_read_timeout(Some(std::time::Duration::from_secs(5))).unwrap();
    let mut stream = StreamOwned::new(ServerConnection::new(tls).unwrap(), stream);
    let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = head.first().and_then(|line| line.split([' ', '?']).nth(1)) else { return };
    let pods = json!({"name": "pods", "singularName": "", "namespaced": true, "kind": "PodMetrics", "verbs": ["list"]});
    let (status, body) = match path.strip_prefix(&format!("/apis/{GROUP}")) {
        Some("") => {
            (200, json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": GROUP, "resources": [pods]}))
        }
        Some("/namespaces/default/pods") => (200, pod_metrics(cluster)),
        _ => (404, json!({})),
    };
    let (body, headers) = (body.to_string(), "Content-Type: application/json\r\nConnection: close");
    _ = write!(stream, "HTTP/1.1 {status} X\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
}

fn pod_metrics(cluster: &Cluster) -> Value {
    let pods = ["agent-1", "agent-2"].into_iter().flat_map(|node| {
        let path = format!("--raw=/api/v1/nodes/{node}/proxy/stats/summary?only_cpu_and_memory=true");
        let summary: Value = serde_json::from_str(&cluster.try_kubectl(&["get", &path]).stdout).unwrap_or_default();
        summary["pods"].as_array().cloned().unwrap_or_default()
    });
    let items = pods.filter(|pod| pod["podRef"]["namespace"] == "default" && pod["containers"][0].is_object()).map(|pod| {
        let main = &pod["containers"][0];
        let (cpu, memory) = (&main["cpu"]["usageNanoCores"], &main["memory"]["workingSetBytes"]);
        json!({
            "metadata": {"name": pod["podRef"]["name"], "namespace": "default"}, "timestamp": main["cpu"]["time"],
            "window": "500ms", "containers": [{"name": main["name"], "usage": {"cpu": format!("{cpu}n"), "memory": memory.to_string()}}],
        })
    });
    json!({"kind": "PodMetricsList", "apiVersion": GROUP, "metadata": {}, "items": Value::from_iter(items)})
}
