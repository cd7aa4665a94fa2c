# Your servers as a Ray cluster, over SSH. Fill in the three marked lines. Then, in this directory:
#
#   make cluster
#   ray up cluster.yaml
#   ray exec cluster.yaml 'python -m mehpan_ray.sweep --space r_mehpan'
#
# docs/cluster.md has the rest.
cluster_name: mehpan

provider:
  type: local
  head_ip: HEAD_ADDRESS # fill in: the server that holds the data
  worker_ips: [WORKER_ADDRESS_1, WORKER_ADDRESS_2] # fill in: the others, or [] if there are none

auth:
  ssh_user: USER_NAME # fill in: your account, the same on every server
  ssh_private_key: cluster/run-make-cluster-first/ssh_key
  # Ray checks no host key. This checks the ones that `make cluster` recorded.
  ssh_proxy_command: cluster/run-make-cluster-first/ssh/ssh --relay %r %n

# Listed individually, so that no data or results in this directory are ever uploaded.
file_mounts:
  ~/mehpan-ray/code/mehpan_ray: mehpan_ray
  ~/mehpan-ray/code/pyproject.toml: pyproject.toml
  ~/mehpan-ray/code/constraints.txt: constraints.txt
  ~/mehpan-ray/code/README.md: README.md
  ~/mehpan-ray/node.sh: cluster/node.sh
  ~/mehpan-ray/bundle: cluster/run-make-cluster-first/bundle
  ~/mehpan-ray/ssh: cluster/run-make-cluster-first/ssh
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - bash ~/mehpan-ray/node.sh install
head_start_ray_commands:
  - bash ~/mehpan-ray/node.sh head
worker_start_ray_commands:
  - bash ~/mehpan-ray/node.sh worker "$RAY_HEAD_IP"
