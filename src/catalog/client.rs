//! Lance's REST client, with a time limit and with no credentials in its errors.

use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::common::plan_err;
use datafusion::error::Result;
use futures::future::BoxFuture;
use lance_namespace::models::{
    DescribeTableRequest, DescribeTableResponse, DescribeTableVersionRequest,
    DescribeTableVersionResponse, ListTableVersionsRequest, ListTableVersionsResponse,
};
use lance_namespace::{ErrorCode, LanceNamespace, NamespaceError};
use lance_namespace_impls::{RestNamespace, RestNamespaceBuilder};
use url::Url;

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// How to reach a Lance REST namespace.
pub(crate) struct Server {
    pub(crate) endpoint: String,
    pub(crate) delimiter: String,
    pub(crate) token: Option<String>,
    pub(crate) api_key: Option<String>,
}

pub(super) struct Client {
    pub(super) inner: RestNamespace,
    secrets: Vec<String>,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.endpoint())
    }
}

fn namespace_error(error: &lance::Error) -> Option<&NamespaceError> {
    match error {
        lance::Error::Namespace { source, .. } => source.downcast_ref(),
        _ => None,
    }
}

pub(super) fn error_code(error: &lance::Error) -> Option<ErrorCode> {
    namespace_error(error).map(NamespaceError::code)
}

/// Lance 14 describes a failed request by debug text, and quotes an answer that it cannot parse.
/// That may hold a credential in an escaped form, which would not be found and hidden.
fn in_plain_words(message: &str) -> String {
    if let Some(rest) = message.strip_prefix("Failed to parse error response: status=") {
        let status = rest.split_once(',').map_or(rest, |(status, _)| status);
        format!("the server answered {status}")
    } else if message.starts_with("Failed to parse response") {
        "the answer is not that of a Lance REST namespace".to_owned()
    } else if message.starts_with("Failed to read response body") {
        "the answer was cut short".to_owned()
    } else if message.starts_with("Failed to execute request") {
        format!("the request failed: {}", innermost_cause(message))
    } else if message.trim_start().starts_with('{') {
        "the server gave no reason".to_owned()
    } else {
        message.to_owned()
    }
}

/// The last text in quotes among the causes in a `reqwest::Error`'s debug form, or else its last word.
fn innermost_cause(debug: &str) -> &str {
    let causes = debug.split_once("source: ").map_or("", |(_, rest)| rest);
    if causes.contains("InvalidCertificate") {
        return "the server's certificate is not valid or not trusted";
    }
    let mut words = causes.rsplit(|c: char| !c.is_alphanumeric());
    (causes.rsplit('"').nth(1))
        .or_else(|| words.find(|word| !word.is_empty()))
        .unwrap_or("no cause is known")
}

impl Client {
    pub(super) fn new(server: &Server) -> Result<Self> {
        let is_plain = Url::parse(&server.endpoint).is_ok_and(|url| {
            matches!(url.scheme(), "http" | "https")
                && url.username().is_empty()
                && url.password().is_none()
                && url.query().is_none()
                && url.fragment().is_none()
        });
        if !is_plain {
            return plan_err!(
                "ENDPOINT must be an http or https URL with no user, password or query; give credentials as TOKEN or API_KEY"
            );
        }
        if server.delimiter.is_empty() {
            return plan_err!("DELIMITER cannot be empty");
        }
        let mut builder = RestNamespaceBuilder::new(server.endpoint.trim_end_matches('/'))
            .delimiter(&server.delimiter);
        let mut secrets = Vec::new();
        for (option, header, prefix, secret) in [
            ("TOKEN", "authorization", "Bearer ", &server.token),
            ("API_KEY", "x-api-key", "", &server.api_key),
        ] {
            let Some(secret) = secret else { continue };
            // Lance leaves out a header that is not valid.
            if secret.is_empty() || !secret.chars().all(|c| c.is_ascii_graphic()) {
                return plan_err!("{option} must be printable ASCII with no spaces");
            }
            builder = builder.header(header, format!("{prefix}{secret}"));
            secrets.push(secret.clone());
        }
        let inner = builder.build();
        Ok(Self { inner, secrets })
    }

    pub(super) fn endpoint(&self) -> &str {
        self.inner.endpoint()
    }

    /// Waits for a request of `self.inner`. A server may quote the credentials that it refuses.
    pub(super) async fn call<T>(
        &self,
        request: BoxFuture<'_, lance::Result<T>>,
    ) -> lance::Result<T> {
        let error = match tokio::time::timeout(TIME_LIMIT, request).await {
            Ok(Ok(response)) => return Ok(response),
            Ok(Err(error)) => error,
            Err(_) => {
                let message = format!("no answer in {} seconds", TIME_LIMIT.as_secs());
                return Err(NamespaceError::ServiceUnavailable { message }.into());
            }
        };
        let (code, message) = match namespace_error(&error) {
            Some(error) => (error.code(), error.message().to_owned()),
            None => (ErrorCode::Internal, error.to_string()),
        };
        let hide = |message: String, secret: &String| message.replace(secret, "***");
        let message = self.secrets.iter().fold(in_plain_words(&message), hide);
        Err(NamespaceError::from_code(code.as_u32(), message).into())
    }
}

/// What Lance needs to renew a table's credentials and to read its versions. It cannot commit.
#[async_trait]
impl LanceNamespace for Client {
    fn namespace_id(&self) -> String {
        self.endpoint().to_owned()
    }

    async fn describe_table(
        &self,
        request: DescribeTableRequest,
    ) -> lance::Result<DescribeTableResponse> {
        self.call(self.inner.describe_table(request)).await
    }

    async fn list_table_versions(
        &self,
        request: ListTableVersionsRequest,
    ) -> lance::Result<ListTableVersionsResponse> {
        self.call(self.inner.list_table_versions(request)).await
    }

    async fn describe_table_version(
        &self,
        request: DescribeTableVersionRequest,
    ) -> lance::Result<DescribeTableVersionResponse> {
        self.call(self.inner.describe_table_version(request)).await
    }
}

#[cfg(test)]
mod tests {
    use super::in_plain_words;

    #[test]
    fn errors_quote_no_debug_text_and_no_raw_answer() {
        for (given, shown) in [
            (
                r#"Failed to parse error response: status=401 Unauthorized, body={"detail": "a\/b"}"#,
                "the server answered 401 Unauthorized",
            ),
            (
                r#"{"code": 16, "detail": "a\/b"}"#,
                "the server gave no reason",
            ),
            (
                r#"Failed to execute request: reqwest::Error { url: "u", source: Error(Connect, Os { message: "Connection refused" }) }"#,
                "the request failed: Connection refused",
            ),
            (
                r#"Failed to execute request: reqwest::Error { url: "u", source: Error(SendRequest, hyper::Error(IncompleteMessage)) }"#,
                "the request failed: IncompleteMessage",
            ),
            ("no table t", "no table t"),
        ] {
            assert_eq!(in_plain_words(given), shown);
        }
    }
}
