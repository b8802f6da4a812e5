"""Host memory and storage behind the devices' prefix caches. See docs/guides/tiers.md. It imports no jax."""
