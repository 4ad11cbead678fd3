"""Several guides as one."""
