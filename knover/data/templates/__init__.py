"""What a chat template needs around it: a sandbox, the usual templates by name, and the choice of one."""
