about: The kubelet's own metrics have the series and labels that dashboards and alerts select, and its probes are counted.
objects:
- {kind: ConfigMap, data: {a: b}}
- kind: Pod
  spec:
    volumes: [{name: c, configMap: {name: p}}, {name: e, emptyDir: {}}]
    containers:
    - volumeMounts: [{name: c, mountPath: /c}, {name: e, mountPath: /e}]
      startupProbe: {exec: {command: ["true"]}, periodSeconds: 1, timeoutSeconds: 30}
      readinessProbe: {exec: {command: ["true"]}, periodSeconds: 2, timeoutSeconds: 30}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", match: ., save: NODE}
- kubectl: get --raw /api/v1/nodes/<<NODE>>/proxy/metrics
  retry: true
  match:
  - '^kubernetes_build_info\{.*git_version="v1\.\d+\..*major="1",minor="\d+",platform="linux/\w+"\} 1$'
  - '^kubelet_node_name\{node="<<NODE>>"\} 1$'
  - '^kubelet_cgroup_version [12]$'
  - '^kubelet_running_pods [1-9]'
  - '^kubelet_running_containers\{container_state="running"\} [1-9]'
  - '^kubelet_active_pods\{static=""\} [1-9]'
  - '^kubelet_desired_pods\{static=""\} [1-9]'
  - '^kubelet_working_pods\{config="desired",lifecycle="sync",static=""\} [1-9]'
  - '^kubelet_mirror_pods \d'
  - '^kubelet_started_pods_total [1-9]'
  - '^kubelet_started_pods_errors_total \d'
  - '^kubelet_started_containers_total\{container_type="container"\} [1-9]'
  - '^kubelet_containers_per_pod_count_bucket\{le="1"\} [1-9]'
  - '^kubelet_container_log_filesystem_used_bytes\{container="main",namespace="<<NS>>",pod="p",uid=".+"\} \d'
  - '^kubelet_runtime_operations_total\{operation_type="run_podsandbox"\} [1-9]'
  - '^kubelet_runtime_operations_total\{operation_type="exec_sync"\} [1-9]'
  - '^kubelet_runtime_operations_total\{operation_type="list_containers"\} [1-9]'
  - '^kubelet_runtime_operations_duration_seconds_bucket\{operation_type="start_container",le="745.0580596923828"\} [1-9]'
  - '^kubelet_run_podsandbox_duration_seconds_count\{runtime_handler=""\} [1-9]'
  - '^kubelet_pod_worker_duration_seconds_bucket\{operation_type="create",le="\+Inf"\} [1-9]'
  - '^kubelet_pod_worker_start_duration_seconds_count [1-9]'
  - '^kubelet_pod_start_duration_seconds_bucket\{le="3600"\} [1-9]'
  - '^kubelet_pod_start_sli_duration_seconds_count [1-9]'
  - '^kubelet_pod_start_total_duration_seconds_count [1-9]'
  - '^kubelet_pod_status_sync_duration_seconds_count [1-9]'
  - '^kubelet_cgroup_manager_duration_seconds_bucket\{operation_type="create",le="10"\} [1-9]'
  - '^kubelet_pleg_relist_duration_seconds_bucket\{le="10"\} [1-9]'
  - '^kubelet_pleg_relist_interval_seconds_count [1-9]'
  - '^kubelet_pleg_last_seen_seconds [1-9]'
  - '^kubelet_http_requests_total\{long_running="false",method="GET",path="metrics",server_type="readwrite"\} [1-9]'
  - '^kubelet_http_inflight_requests\{long_running="false",method="GET",path="metrics",server_type="readwrite"\} [1-9]'
  - '^storage_operation_duration_seconds_bucket\{migrated="false",operation_name="volume_mount",status="success",volume_plugin="kubernetes.io/configmap",le="600"\} [1-9]'
  - '^volume_operation_total_seconds_count\{operation_name="overall_volume_mount",plugin_name="kubernetes.io/empty-dir"\} [1-9]'
  - '^volume_manager_total_volumes\{plugin_name="kubernetes.io/empty-dir",state="actual_state_of_world"\} [1-9]'
  - '^volume_manager_total_volumes\{plugin_name="kubernetes.io/configmap",state="desired_state_of_world"\} [1-9]'
  - '^rest_client_requests_total\{code="200",host="[^/"]+",method="PATCH"\} [1-9]'
  - '^rest_client_request_duration_seconds_bucket\{host="[^/"]+",verb="PATCH",le="60"\} [1-9]'
  - '^rest_client_rate_limiter_duration_seconds_count\{host="[^/"]+",verb="PATCH"\} [1-9]'
  - '^process_cpu_seconds_total \d'
  - '^process_resident_memory_bytes [1-9]'
  - '^process_open_fds [1-9]'
  - '^process_max_fds [1-9]'
  - '^process_start_time_seconds [1-9]'
  - '^go_goroutines [1-9]'
  - '^# TYPE kubelet_pod_worker_duration_seconds histogram$'
  not: ['^prober_', '^kubernetes_healthcheck']
- kubectl: get --raw /api/v1/nodes/<<NODE>>/proxy/metrics/probes
  retry: true
  match:
  - '^prober_probe_total\{container="main",namespace="<<NS>>",pod="p",pod_uid=".+",probe_type="Readiness",result="successful"\} [1-9]'
  - '^prober_probe_total\{container="main",namespace="<<NS>>",pod="p",pod_uid=".+",probe_type="Startup",result="successful"\} [1-9]'
  - '^prober_probe_duration_seconds_bucket\{container="main",namespace="<<NS>>",pod="p",probe_type="Readiness",le="10"\} \d'
- {kubectl: "get --raw /api/v1/nodes/<<NODE>>/proxy/healthz", is: ok}
- kubectl: get --raw /api/v1/nodes/<<NODE>>/proxy/metrics/slis
  match:
  - '^kubernetes_healthcheck\{name="ping",type="healthz"\} 1$'
  - '^kubernetes_healthchecks_total\{name="ping",status="success",type="healthz"\} [1-9]'
  - '^process_start_time_seconds [1-9]'
- {delete: pod/p}
- {gone: pod/p}
- {kubectl: "get --raw /api/v1/nodes/<<NODE>>/proxy/metrics/probes", retry: true, not: 'namespace="<<NS>>"'}
- kubectl: get --raw /api/v1/nodes/<<NODE>>/proxy/metrics
  retry: true
  match:
  - '^storage_operation_duration_seconds_count\{migrated="false",operation_name="volume_unmount",status="success",volume_plugin="kubernetes.io/empty-dir"\} [1-9]'
  - '^kubelet_cgroup_manager_duration_seconds_count\{operation_type="destroy"\} [1-9]'
  - '^kubelet_pod_worker_duration_seconds_count\{operation_type="terminated"\} [1-9]'
