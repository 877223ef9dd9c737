# Claims of this class become Mesos reservations and persistent volumes. The scheduler needs a --role.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: mesos
provisioner: k8s.mesosphere.io
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Delete
