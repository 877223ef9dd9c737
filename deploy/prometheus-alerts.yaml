# Alert rules for mesolet's schedulers. Scrape /metrics of every scheduler, standbys too, with one job for each framework.
groups:
  - name: mesolet
    rules:
      - alert: MesoletAbsent
        expr: absent(mesolet_scheduler_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No mesolet scheduler is scraped.
          description: Pods run on, but none is placed, and Mesos removes them all when --failover-timeout has passed.
      - alert: MesoletNoLeader
        expr: sum by (job) (mesolet_scheduler_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Every scheduler of {{ $labels.job }} stands by.
          description: Their logs say who holds the Lease, or why the API server does not answer.
      - alert: MesoletNotSubscribed
        expr: mesolet_scheduler_leader == 1 and mesolet_scheduler_subscribed == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The leader, {{ $labels.instance }}, has no Mesos master.
          description: No pod is placed. Its log says what the master answers.
      - alert: MesoletResubscribing
        expr: increase(mesolet_scheduler_subscriptions_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing the Mesos master."
          description: Look for masters that fail over, or a proxy that ends long connections.
      - alert: MesoletCallsFail
        expr: increase(mesolet_scheduler_mesos_errors_total{kind=~"rejected|operator_api"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls from {{ $labels.instance }} to the master fail ({{ $labels.kind }}).
          description: Its log names the call. Check the master's ACLs for the scheduler's principal.
      - alert: MesoletPodsPending
        expr: mesolet_scheduler_pending_pods > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods have no task, and for 15 minutes there have always been some."
          description: "`mesolet status` lists them, and `mesolet why POD` gives the fix."
      - alert: MesoletFalseStarts
        expr: increase(mesolet_scheduler_false_starts_total[5m]) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tasks keep ending before their pod or kubelet begins.
          description: Most often agents cannot fetch or start the executor. `mesolet status` or `mesolet why POD` has the message.
      - alert: MesoletTasksUnreachable
        expr: mesolet_scheduler_tasks{state="TASK_UNREACHABLE"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods are on agents that the master cannot reach."
          description: They may still run. Bring the agents back, or mark them gone; `mesolet status` names them.
      - alert: MesoletPodRecordsPending
        expr: mesolet_scheduler_pending_pod_records > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot tell nodes of {{ $value }} pod addresses."
          description: While any NetworkPolicy exists, new pods wait for that. Its log has the API server's answer.
      - alert: MesoletOffersHeld
        expr: mesolet_scheduler_held_offers > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds offers at every scrape."
          description: It should answer each within seconds. Other frameworks may starve meanwhile.
      - alert: MesoletSchedulerBusy
        expr: rate(mesolet_scheduler_step_duration_seconds_sum[5m]) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} spends over 80% of its time deciding."
          description: Offers and statuses wait. Start it with --profiling to see where the time goes.
