about: cAdvisor's metrics describe the root, each pod, its sandbox and its containers, and only the sandbox has the pod's traffic.
objects:
- kind: Pod
  spec:
    containers:
    - sh: exec httpd -f -p 8080
      resources: {requests: {cpu: 50m}, limits: {cpu: 200m, memory: 64Mi}}
      readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", match: ., save: NODE}
- kubectl: get --raw /api/v1/nodes/<<NODE>>/proxy/metrics/cadvisor
  retry: true
  match:
  - '^container_memory_working_set_bytes\{container="",id="/",image="",name="",namespace="",pod=""\} [1-9]'
  - '^container_memory_working_set_bytes\{container="",id="/[^"]+",image="",name="",namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_memory_working_set_bytes\{container="",id="/[^"]+",image="[^"]+",name="\w+",namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_memory_working_set_bytes\{container="main",id="/[^"]+",image="[^"]*busybox:test",name="\w+",namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_cpu_usage_seconds_total\{container="main",cpu="total",id="/[^"]+",image="[^"]*busybox:test",name="\w+",namespace="<<NS>>",pod="p"\} \d'
  - '^container_memory_failures_total\{container="main",failure_type="pgfault",id="/[^"]+",image="[^"]*busybox:test",name="\w+",namespace="<<NS>>",pod="p",scope="container"\} [1-9]'
  - '^container_ulimits_soft\{container="main",id="/[^"]+",image="[^"]*busybox:test",name="\w+",namespace="<<NS>>",pod="p",ulimit="max_open_files"\} [1-9]'
  - '^container_cpu_user_seconds_total\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_cpu_system_seconds_total\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_cpu_cfs_periods_total\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_cpu_cfs_throttled_periods_total\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_cpu_cfs_throttled_seconds_total\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_memory_rss\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_memory_cache\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_memory_swap\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_memory_mapped_file\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_memory_kernel_usage\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_memory_failcnt\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_memory_total_inactive_file_bytes\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_oom_events_total\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_threads_max\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_spec_memory_reservation_limit_bytes\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_spec_memory_swap_limit_bytes\{container="main",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_memory_usage_bytes\{container="main",.*namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_processes\{container="main",.*namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_threads\{container="main",.*namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_file_descriptors\{container="main",.*namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_sockets\{container="main",.*namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_spec_cpu_shares\{container="main",.*namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_start_time_seconds\{container="main",.*namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_last_seen\{container="main",.*namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_spec_cpu_quota\{container="main",.*namespace="<<NS>>",pod="p"\} 20000\b'
  - '^container_spec_cpu_period\{container="main",.*namespace="<<NS>>",pod="p"\} 100000\b'
  - '^container_spec_memory_limit_bytes\{container="main",.*namespace="<<NS>>",pod="p"\} 6\.?7108864'
  - '^container_network_receive_bytes_total\{container="",id="/[^"]+",image="[^"]+",interface="eth0",name="\w+",namespace="<<NS>>",pod="p"\} [1-9]'
  - '^container_network_receive_packets_total\{.*interface="eth0",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_network_receive_packets_dropped_total\{.*interface="eth0",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_network_receive_errors_total\{.*interface="eth0",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_network_transmit_bytes_total\{.*interface="eth0",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_network_transmit_packets_total\{.*interface="eth0",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_network_transmit_packets_dropped_total\{.*interface="eth0",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_network_transmit_errors_total\{.*interface="eth0",.*namespace="<<NS>>",pod="p"\} \d'
  - '^container_fs_usage_bytes\{container="",device="/[^"]*",id="/",image="",name="",namespace="",pod=""\} [1-9]'
  - '^container_fs_limit_bytes\{container="",device="/[^"]*",id="/",image="",name="",namespace="",pod=""\} [1-9]'
  - '^container_fs_inodes_free\{container="",device="/[^"]*",id="/",image="",name="",namespace="",pod=""\} [1-9]'
  - '^machine_cpu_cores\{boot_id="[^"]+",machine_id="[^"]*",system_uuid="[^"]*"\} [0-9]'
  - '^machine_memory_bytes\{.*\} [1-9]'
  - '^machine_cpu_physical_cores\{.*\} [1-9]'
  - '^cadvisor_version_info\{.*kernelVersion="\d.*\} 1$'
  - '^container_scrape_error 0$'
  not:
  - '^container_network_\w+\{.*image="",.*namespace="<<NS>>"'
  - '^container_network_\w+\{container="main"'
- kubectl: get --raw /api/v1/nodes/<<NODE>>/proxy/metrics/resource
  retry: true
  match:
  - '^container_cpu_usage_seconds_total\{container="main",namespace="<<NS>>",pod="p"\} \S+ \d{13}$'
  - '^container_start_time_seconds\{container="main",namespace="<<NS>>",pod="p"\} \S+$'
  - '^container_swap_usage_bytes\{container="main",namespace="<<NS>>",pod="p"\} 0 \d{13}$'
  - '^pod_memory_working_set_bytes\{namespace="<<NS>>",pod="p"\} [1-9]\S+ \d{13}$'
  - '^node_swap_usage_bytes \S+ \d{13}$'
  - '^resource_scrape_error 0$'
