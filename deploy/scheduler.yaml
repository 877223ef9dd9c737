# The settings of `mesolet scheduler`: any of its flags, without the dashes. To check them against the cluster:
#   mesolet doctor --settings /etc/mesolet/scheduler.yaml

# host:port, a comma-separated list, or zk://host:2181,.../mesos
master: 127.0.0.1:5050

# Where pods come from: an API server, or else a directory.
kubeconfig: /etc/mesolet/kubeconfig
#pods: /etc/mesolet/pods

# Beside kube-scheduler, only the pods that ask for this name are placed.
#scheduler-name: mesolet

# These names are those of mesos-acls.json.
#role: mesolet
#principal: mesolet
#secret-file: /etc/mesolet/secret
# Beyond loopback the secret is sent only over TLS, unless you allow plaintext.
#ca-file: /etc/mesolet/mesos-ca.crt
#allow-plaintext-credentials: true

# Agents fetch the executor from the scheduler, by default from any port. A firewall needs a fixed one.
#fetch-listen: 0.0.0.0:10252

#log-format: json

# The scheduler passes these to every executor.
kubelet:
  cluster-dns: [10.96.0.10]
