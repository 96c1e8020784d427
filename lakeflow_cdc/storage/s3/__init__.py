"""The settings, credentials and client for S3."""
