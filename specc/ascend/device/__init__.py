"""Running a package on NPUs, through ACL and HCCL."""
