"""Where runs can lie: in a folder of this machine, on a network file system, or in S3."""
