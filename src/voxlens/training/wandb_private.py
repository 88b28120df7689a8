"""The private wandb name that voxlens uses. A test fails if it is removed."""


def has_stored_key(base_url: str) -> bool:
    """Return whether `wandb login` stored a key for this server. The public `wandb.login` would prompt."""
    from wandb.sdk.lib.wbauth import read_netrc_auth

    return bool(read_netrc_auth(host=base_url))
