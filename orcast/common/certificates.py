"""Descriptions of TLS certificate verification failures."""

import ssl

# X509_V_ERR_CA_CERT_MISSING_KEY_USAGE, which only `ssl.VERIFY_X509_STRICT` reports.
_MISSING_KEY_USAGE_CODE = 92


def describe_certificate_error(error: BaseException | None) -> str | None:
    """Return why a certificate was rejected, if that is `error` or one of its causes. The text holds no secret."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    if error.verify_code == _MISSING_KEY_USAGE_CODE:
        return (
            "the CA certificate has no key usage extension, which Python 3.13 and later require; "
            "reissue it with keyUsage=keyCertSign"
        )
    return f"the certificate was rejected: {error.verify_message}"
