# docker compose --file deploy/compose.yaml up --build --attach rank0 --attach rank1
# No port is published: the keys are for this example, and etcd and UCX ask for none.
name: damacy

x-keys: &keys
  AWS_ACCESS_KEY_ID: example
  AWS_SECRET_ACCESS_KEY: example-secret

x-variables: &variables
  <<: *keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  NIXL_ETCD_ENDPOINTS: http://etcd:2379
  UCX_TLS: tcp,self
  UCX_NET_DEVICES: eth0
  WORLD_SIZE: "2"

x-damacy: &damacy
  build: {context: .., dockerfile: deploy/Dockerfile}

# Each container is a node of one rank, so the two talk over UCX.
# On the CPU. For GPUs, add "gpus: all" here, and a LOCAL_RANK to each rank.
x-rank: &rank
  <<: *damacy
  command: [python, rank.py, "s3://data/example.zarr"]
  depends_on:
    etcd: {condition: service_started}
    example: {condition: service_completed_successfully}

services:
  etcd:
    image: quay.io/coreos/etcd:v3.5.21
    command:
      - etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --listen-peer-urls=http://127.0.0.1:2380

  s3:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    command: [server, -dir=/tmp, -s3, -master.telemetry=false, -master.volumeSizeLimitMB=64]
    environment: *keys

  example:
    <<: *damacy
    command: [python, write_example.py, "s3://data/example.zarr"]
    environment: *variables
    depends_on: [s3]
    restart: on-failure:10 # until S3 is up

  rank0:
    <<: *rank
    environment: {<<: *variables, RANK: "0"}

  rank1:
    <<: *rank
    environment: {<<: *variables, RANK: "1"}
