//! The settings that a scheduler can change under running pods. A change applies to whatever is started after it. A few
//! are read only as the kubelet starts, so an executor restarts its kubelet to apply them.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use mesolet_daemon::duration;
use mesolet_pod::{Bytes, Millicpus};

use crate::{GracePeriods, InvalidValue, MinimumReclaim, Sources, Thresholds, settings};

settings! {
    #![heading = "Kubelet"]
    pub struct KubeletConfig {
        /// The most pods that the node runs
        max_pods: u64 = 250,
        /// The most pods for each core; 0 for no such limit
        pods_per_core: u64,
        /// How often everything is checked against the runtime, in case an event was missed
        sync_frequency: Duration = Duration::from_mins(1),
        /// The longest wait before a crashing container is started again
        max_container_restart_period: Duration = Duration::from_mins(5),
    }
    flatten: {
        dns: DnsConfig,
        admission: AdmissionConfig,
        api_client: ApiClientConfig,
        cgroups: CgroupConfig,
        images: ImagePullConfig,
        logs: LogConfig,
        eviction: EvictionConfig,
        gc: GcConfig,
        server: ServerConfig,
    }
}

impl KubeletConfig {
    /// `sync_frequency`, within the range that a timer can use.
    pub fn sync_period(&self) -> Duration {
        self.sync_frequency.clamp(Duration::from_millis(100), Duration::from_hours(24))
    }
}

settings! {
    pub struct DnsConfig {
        /// The DNS servers of pods whose policy is ClusterFirst
        #[flag(value_name = "IP,...", is_comma_separated)]
        cluster_dns: Vec<IpAddr>,
        /// The domain in which pods search for names
        #[flag(value_name = "DOMAIN")]
        cluster_domain: String = "cluster.local".into(),
        /// The resolver configuration that pods inherit; empty for none [default: the host's]
        #[flag(value_name = "FILE")]
        resolv_conf: Option<String>,
    }
}

settings! {
    /// What pods may use of the host. An `Option` that is `None` does not restrict an API server's pods.
    pub struct AdmissionConfig {
        /// Allow privileged containers [default: only for an API server's pods]
        allow_privileged: Option<bool>,
        /// The pod sources that may use the host's network; * for all [default: file,mesos,api]
        host_network_sources: Option<Sources>,
        /// The pod sources that may use the host's PID namespace [default: file,mesos,api]
        host_pid_sources: Option<Sources>,
        /// The pod sources that may use the host's IPC namespace [default: file,mesos,api]
        host_ipc_sources: Option<Sources>,
        /// Sysctls that pods may set besides the safe ones; a name may end in *
        #[flag(value_name = "NAME,...", is_comma_separated)]
        allowed_unsafe_sysctls: Vec<String>,
    }
}

settings! {
    pub struct ApiClientConfig {
        /// Calls to the API server in a second; 0 for no limit
        kube_api_qps: u32 = 50,
        /// Calls to the API server that may go at once
        kube_api_burst: u32 = 100,
        /// Events written in a second; 0 for no limit
        event_qps: u32 = 50,
        /// Events that may be written at once
        event_burst: u32 = 100,
        /// How often the node's status is worked out; it is written when it has changed, and every five minutes
        #[flag(check = validate_period)]
        node_status_update_frequency: Duration = Duration::from_secs(10),
    }
}

settings! {
    pub struct CgroupConfig {
        /// Make each absent CPU or memory limit equal the request
        contain_pods: bool,
        /// With --contain-pods, the CPU limit of a pod that asks for none; 0 for no limit
        contain_cpu: Millicpus = Millicpus(100),
        /// With --contain-pods, the memory limit of a pod that asks for none; 0 for no limit
        contain_memory: Bytes = Bytes(64 << 20),
        /// The most memory that all pods together may use [default: all that is allocatable]
        pods_memory_ceiling: Option<Bytes>,
        /// Enforce CPU limits
        cpu_cfs_quota: bool = true,
        /// The period over which CPU limits are enforced
        #[flag(check = validate_cfs_period)]
        cpu_cfs_quota_period: Duration = Duration::from_millis(100),
        /// The most processes and threads in one pod; -1 for no limit [default: a quarter of what the machine allows]
        #[flag(range = -1..=1 << 22)]
        pod_max_pids: Option<i64>,
    }
}

settings! {
    pub struct ImagePullConfig {
        /// The most image pulls started in a second; 0 for no limit
        registry_qps: u32 = 5,
        /// How many pulls may start at once before --registry-qps holds them back
        registry_burst: u32 = 10,
        /// The most image pulls at one time; 0 for no limit
        max_parallel_image_pulls: usize,
        /// The directory of the node's Docker config.json [default: the root directory, $DOCKER_CONFIG or ~/.docker]
        docker_config: Option<PathBuf>,
    }
}

settings! {
    pub struct LogConfig {
        /// The size at which a container's log is rotated
        container_log_max_size: Bytes = Bytes(10 << 20),
        /// The most log files of one run of a container
        #[flag(range = 2..=65535)]
        container_log_max_files: u16 = 5,
        /// How often the size of logs is checked; ten times as often while one is growing fast
        #[flag(check = validate_period)]
        container_log_monitor_interval: Duration = Duration::from_secs(1),
    }
}

settings! {
    pub struct EvictionConfig {
        /// Evict at once below these, as in memory.available<100Mi,nodefs.available<10%; empty for never [default: 100Mi
        /// of memory, 5% of inodes, and 10% of nodefs or 15% of imagefs but at most 2Gi]
        #[flag(value_name = "THRESHOLDS")]
        eviction_hard: Option<Thresholds>,
        /// Evict when below these for their grace periods
        #[flag(value_name = "THRESHOLDS", requires = "eviction-soft-grace-period")]
        eviction_soft: Option<Thresholds>,
        /// How long each soft threshold may stay crossed, as in memory.available=90s
        #[flag(value_name = "PERIODS")]
        eviction_soft_grace_period: Option<GracePeriods>,
        /// The most seconds that a pod gets to stop in a soft eviction; negative for its own grace period
        #[flag(value_name = "SECONDS")]
        eviction_max_pod_grace_period: i64,
        /// How far beyond its threshold eviction frees a resource, as in nodefs.available=1Gi
        #[flag(value_name = "AMOUNTS")]
        eviction_minimum_reclaim: Option<MinimumReclaim>,
        /// How long pods are still refused after a shortage has ended
        eviction_pressure_transition_period: Duration = Duration::from_mins(5),
        /// The longest time between two checks of the eviction thresholds
        #[flag(check = validate_period)]
        housekeeping_interval: Duration = Duration::from_secs(10),
        /// How often the disk use of pods with a limit on it is measured
        #[flag(check = validate_period)]
        volume_stats_agg_period: Duration = Duration::from_mins(1),
    }
}

settings! {
    /// Garbage collection of dead containers and unused images.
    pub struct GcConfig {
        /// The least age of a dead container that is collected
        minimum_container_ttl_duration: Duration,
        /// The most dead runs kept of each container; negative for all
        maximum_dead_containers_per_container: i64 = 1,
        /// The most dead containers kept on the node; negative for no such limit
        maximum_dead_containers: i64 = -1,
        /// How full the disk of images is when unused ones are collected; 100 for never
        #[flag(value_name = "PERCENT", range = 0..=100)]
        image_gc_high_threshold: u8 = 85,
        /// How full the disk of images is when collection stops
        #[flag(value_name = "PERCENT", range = 0..=100)]
        image_gc_low_threshold: u8 = 80,
        /// How long an image must have been unused to be collected
        minimum_image_ttl_duration: Duration = Duration::from_mins(2),
        /// Collect an image that has been unused for this long even if there is room; 0 for never
        image_maximum_gc_age: Duration,
    }
}

settings! {
    pub struct ServerConfig {
        /// Serve logs, exec, attach, port forwarding and profiles
        enable_debugging_handlers: bool = true,
        /// The port on 127.0.0.1 that serves the statistics of the machine and its containers to anyone; 0 for none
        #[flag(value_name = "PORT")]
        cadvisor_port: u16,
        /// How long an exec, attach or port-forward connection may carry no data; 0 for no limit
        streaming_connection_idle_timeout: Duration = Duration::from_hours(4),
        /// How long the API server's review of a token is cached
        authentication_token_webhook_cache_ttl: Duration = Duration::from_mins(2),
        /// How long the API server's permission for a request is kept
        authorization_webhook_cache_authorized_ttl: Duration = Duration::from_mins(5),
        /// How long the API server's refusal of a request is kept
        authorization_webhook_cache_unauthorized_ttl: Duration = Duration::from_secs(30),
    }
}

fn validate_period(duration: &str) -> Result<(), InvalidValue> {
    Ok(duration::parse_period(duration).map(drop)?)
}

fn validate_cfs_period(period: &str) -> Result<(), InvalidValue> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(1);
    if allowed.contains(&duration::parse(period)?) { Ok(()) } else { Err(InvalidValue::QuotaPeriod) }
}
