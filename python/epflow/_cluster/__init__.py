"""What `epflow check` runs on each rank."""
