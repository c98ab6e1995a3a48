"""Real nodes on a real SuperLink, behind the gateway, with TLS and authentication."""
