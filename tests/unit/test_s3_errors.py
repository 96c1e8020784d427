import re

import pytest
from botocore import exceptions as aws

from lakeflow_cdc.model.error_policy import is_retryable
from lakeflow_cdc.storage.s3.credentials import aws_errors


def answer(status, code):
    return aws.ClientError({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, "ListObjectsV2")


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (aws.ConnectionClosedError(endpoint_url="u"), True),
        (aws.EndpointConnectionError(endpoint_url="u"), True),
        (aws.ReadTimeoutError(endpoint_url="u"), True),
        (aws.IncompleteReadError(actual_bytes=1, expected_bytes=2), True),
        (aws.SSLError(endpoint_url="u", error="EOF occurred in violation of protocol"), True),
        (answer(503, "SlowDown"), True),
        (answer(500, "InternalError"), True),
        (aws.SSLError(endpoint_url="u", error="[SSL: CERTIFICATE_VERIFY_FAILED]"), False),
        (aws.NoCredentialsError(), False),
        (answer(403, "AccessDenied"), False),
        (answer(404, "NoSuchBucket"), False),
    ],
)
def test_job_outlasts_a_store_that_is_away_but_not_one_that_refuses_it(error, passes):
    with pytest.raises(OSError, match=re.escape(str(error))) as raised, aws_errors():
        raise error
    from_a_task = RuntimeError(str(raised.value))
    assert (is_retryable(raised.value), is_retryable(from_a_task)) == (passes, passes)
