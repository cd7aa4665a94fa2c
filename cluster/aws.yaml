# An example for AWS, checked against Ray's schema and never launched. Run `ray up cluster/aws.yaml` from the checkout.
# Addresses are not known in advance, so there is no TLS and no host key check:
# keep the nodes in a dedicated private subnet.
cluster_name: mehpan
max_workers: 2

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false # `ray down` terminates the instances, where Ray would stop them and keep their disks

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  worker:
    min_workers: 2
    max_workers: 2
    resources: {}
    node_config: &machine
      InstanceType: g5.2xlarge
      ImageId: IMAGE_ID # fill in: an image with NVIDIA's driver and Python 3.14
      SubnetIds: [SUBNET_ID] # fill in
      # fill in: a group that allows all TCP between its members, and SSH from your address only.
      # Ray's default group allows SSH from anywhere.
      SecurityGroupIds: [SECURITY_GROUP_ID]
      MetadataOptions: { HttpTokens: required, HttpPutResponseHopLimit: 1 }
      BlockDeviceMappings:
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 200, Encrypted: true, DeleteOnTermination: true } }
  head:
    resources: {}
    node_config:
      <<: *machine
      # fill in: a profile that may only describe instances, and run, tag and terminate them in that subnet.
      # Ray's default profile has full access to EC2 and S3.
      IamInstanceProfile: { Name: INSTANCE_PROFILE_NAME }

file_mounts:
  ~/mehpan-ray/code/mehpan_ray: mehpan_ray
  ~/mehpan-ray/code/pyproject.toml: pyproject.toml
  ~/mehpan-ray/code/constraints.txt: constraints.txt
  ~/mehpan-ray/code/README.md: README.md
  ~/mehpan-ray/node.sh: cluster/node.sh
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - bash ~/mehpan-ray/node.sh install --no-tls
head_setup_commands:
  - ~/mehpan-ray/venv/bin/python -m pip install --quiet boto3
head_start_ray_commands:
  - bash ~/mehpan-ray/node.sh head
worker_start_ray_commands:
  - bash ~/mehpan-ray/node.sh worker "$RAY_HEAD_IP"
