# kubectl create secret generic damacy-s3 \
#   --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=... --from-literal=AWS_REGION=...
# kubectl apply --filename deploy/kubernetes.yaml
#
# etcd holds only what live ranks publish again by themselves, so one member without a volume will do.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: damacy-etcd
spec:
  selector:
    matchLabels: {app: damacy-etcd}
  strategy: {type: Recreate}
  template:
    metadata:
      labels: {app: damacy-etcd}
    spec:
      containers:
        - name: etcd
          image: quay.io/coreos/etcd:v3.5.21
          command:
            - etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://damacy-etcd:2379
            - --listen-peer-urls=http://127.0.0.1:2380
          readinessProbe:
            httpGet: {path: /health, port: 2379}
---
apiVersion: v1
kind: Service
metadata:
  name: damacy-etcd
spec:
  selector: {app: damacy-etcd}
  ports:
    - port: 2379
---
# Neither etcd nor UCX asks who is calling, so only the ranks may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: damacy
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [damacy-etcd, damacy-rank]}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: damacy-rank}
---
# A pod is a node. To share one cache among a machine's GPUs, give one pod all of them, and start
# its ranks with torchrun. Its memory limit must then cover the host_cache_bytes of them all.
apiVersion: batch/v1
kind: Job
metadata:
  name: damacy
spec:
  completionMode: Indexed
  completions: 2 # these two, and WORLD_SIZE, are the number of ranks
  parallelism: 2
  backoffLimitPerIndex: 3
  template:
    metadata:
      labels: {app: damacy-rank}
    spec:
      restartPolicy: Never
      containers:
        - name: rank
          image: registry.example.org/damacy:0.1 # yours, built from the Dockerfile
          command: [python, rank.py, "s3://data/example.zarr"]
          envFrom:
            - secretRef: {name: damacy-s3}
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: WORLD_SIZE, value: "2"}
            - {name: NIXL_ETCD_ENDPOINTS, value: "http://damacy-etcd:2379"}
            # For RDMA, drop these two, request the device, and add the capability IPC_LOCK.
            - {name: UCX_TLS, value: "tcp,self"}
            - {name: UCX_NET_DEVICES, value: eth0}
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
      # For a disk cache that later jobs find, add "/cache" to the command, and these lines. The
      # machine's folder must be writable by user 1000.
      #     volumeMounts: [{name: cache, mountPath: /cache}]
      # volumes: [{name: cache, hostPath: {path: /mnt/nvme/damacy, type: Directory}}]
