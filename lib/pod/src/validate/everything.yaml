# A pod that the API server accepts, with most of the fields that have rules.
apiVersion: v1
kind: Pod
metadata:
  name: p
  namespace: default
  labels: {app: web, example.com/tier: front}
  annotations: {example.com/Note: any text}
spec:
  activeDeadlineSeconds: 60
  terminationGracePeriodSeconds: 20
  restartPolicy: OnFailure
  serviceAccountName: robot
  hostname: web
  subdomain: all
  hostNetwork: false
  hostIPC: false
  hostPID: false
  hostUsers: true
  shareProcessNamespace: true
  os: {name: linux}
  dnsPolicy: None
  dnsConfig: {nameservers: [192.0.2.1], searches: [example.com], options: [{name: ndots, value: "2"}]}
  hostAliases: [{ip: 192.0.2.2, hostnames: [db.example.com]}]
  imagePullSecrets: [{name: registry}]
  readinessGates: [{conditionType: example.com/ready}]
  schedulingGates: [{name: example.com/quota}]
  priorityClassName: high
  preemptionPolicy: Never
  runtimeClassName: other
  resourceClaims: [{name: device, resourceClaimName: claim}]
  overhead: {cpu: 10m}
  resources: {requests: {cpu: "1"}, limits: {cpu: "2", memory: 1Gi}}
  nodeSelector: {disk: fast}
  tolerations:
    - {key: a, operator: Equal, value: b, effect: NoExecute, tolerationSeconds: 5}
    - {operator: Exists}
  topologySpreadConstraints:
    - maxSkew: 1
      minDomains: 2
      topologyKey: zone
      whenUnsatisfiable: DoNotSchedule
      nodeAffinityPolicy: Honor
      nodeTaintsPolicy: Ignore
      labelSelector: {matchLabels: {a: b}}
      matchLabelKeys: [c]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: a, operator: In, values: [b]}, {key: c, operator: Gt, values: ["1"]}]
            matchFields: [{key: metadata.name, operator: In, values: [node]}]
      preferredDuringSchedulingIgnoredDuringExecution:
        - {weight: 1, preference: {matchExpressions: [{key: a, operator: NotIn, values: [b]}]}}
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: zone
          labelSelector: {matchExpressions: [{key: a, operator: In, values: [b]}]}
          namespaces: [other]
          matchLabelKeys: [c]
          mismatchLabelKeys: [d]
      preferredDuringSchedulingIgnoredDuringExecution:
        - {weight: 1, podAffinityTerm: {topologyKey: zone, namespaceSelector: {matchLabels: {a: b}}}}
  securityContext:
    runAsUser: 1
    runAsGroup: 1
    fsGroup: 1
    fsGroupChangePolicy: Always
    supplementalGroups: [2]
    supplementalGroupsPolicy: Merge
    seLinuxChangePolicy: Recursive
    seccompProfile: {type: Localhost, localhostProfile: a/b.json}
    appArmorProfile: {type: Localhost, localhostProfile: strict}
    sysctls: [{name: net.ipv4.tcp_syncookies, value: "1"}, {name: kernel.shm_rmid_forced, value: "1"}]
  volumes:
    - {name: scratch, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
    - {name: host, hostPath: {path: /srv, type: Directory}}
    - {name: map, configMap: {name: m, defaultMode: 0600, items: [{key: k, path: a/b, mode: 0400}]}}
    - {name: secret, secret: {secretName: s, items: [{key: k, path: a}]}}
    - {name: claim, persistentVolumeClaim: {claimName: c}}
    - name: self
      downwardAPI:
        items:
          - {path: labels, fieldRef: {fieldPath: metadata.labels}}
          - {path: cpu, resourceFieldRef: {containerName: main, resource: limits.cpu, divisor: 1m}}
    - name: mixed
      projected:
        sources:
          - configMap: {name: m, items: [{key: k, path: a}]}
          - secret: {name: s, items: [{key: k, path: b}]}
          - downwardAPI: {items: [{path: c, fieldRef: {fieldPath: metadata.name}}]}
          - serviceAccountToken: {path: token, expirationSeconds: 600}
  initContainers:
    - {name: init, image: "a:1", ports: [{containerPort: 80, hostPort: 8080}]}
    - {name: sidecar, image: a, restartPolicy: Always, startupProbe: {grpc: {port: 90}}}
  containers:
    - name: main
      image: a
      imagePullPolicy: Never
      command: [sh]
      args: [-c]
      workingDir: /srv
      terminationMessagePath: /end
      terminationMessagePolicy: File
      ports:
        - {name: http, containerPort: 80, hostPort: 8080, hostIP: 127.0.0.1, protocol: TCP}
        - {name: dns, containerPort: 53, hostPort: 8080, hostIP: 127.0.0.1, protocol: UDP}
      env:
        - {name: A, value: a}
        - {name: B, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: "metadata.labels['app']"}}}
        - {name: C, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
        - {name: D, valueFrom: {configMapKeyRef: {name: m, key: k}}}
        - {name: E, valueFrom: {secretKeyRef: {name: s, key: k}}}
      envFrom: [{prefix: M_, configMapRef: {name: m}}, {secretRef: {name: s}}]
      resources:
        requests: {cpu: 100m, memory: 1Mi, example.com/gpu: 1}
        limits: {cpu: 200m, ephemeral-storage: 1G, example.com/gpu: 1}
        claims: [{name: device}]
      resizePolicy: [{resourceName: cpu, restartPolicy: RestartContainer}]
      volumeMounts:
        - {name: scratch, mountPath: /a, subPath: a, mountPropagation: HostToContainer}
        - {name: host, mountPath: /b, subPathExpr: $(A), readOnly: true, recursiveReadOnly: IfPossible}
      volumeDevices: [{name: claim, devicePath: /dev/x}]
      securityContext:
        runAsUser: 2
        privileged: false
        allowPrivilegeEscalation: false
        procMount: Default
        capabilities: {add: [NET_ADMIN], drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      livenessProbe:
        httpGet: {port: http, path: /, scheme: HTTPS, httpHeaders: [{name: X-A, value: b}]}
        initialDelaySeconds: 1
        timeoutSeconds: 1
        periodSeconds: 1
        successThreshold: 1
        failureThreshold: 1
        terminationGracePeriodSeconds: 1
      readinessProbe: {tcpSocket: {port: 80}, successThreshold: 2}
      lifecycle: {postStart: {exec: {command: [a]}}, preStop: {sleep: {seconds: 5}}}
