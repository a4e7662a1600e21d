"""Certificates for a proxy that listens with TLS."""

import ssl

import trustme


def issue_certificate(pem):
    """Write a key and a certificate for 127.0.0.1 from a new authority. Returns a client's context that trusts it."""
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust)
    return trust
