//! Checks the values of storage options.
//!
//! object_store 0.14 puts them into headers and URLs when it signs a request, and panics if they do
//! not fit there (`AwsAuthorizer::authorize`). No error here shows a value, which may be a secret.

use std::collections::HashMap;

use datafusion::common::{Result, plan_err};
use url::Url;

/// The keys whose values are documents, such as JSON or PEM, end in one of these.
const DOCUMENTS: [&str; 3] = ["service_account", "service_account_key", "certificate"];
/// Lance takes these from the environment for S3, unless an option replaces them.
const S3_VARIABLES: [&str; 6] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT",
    "AWS_ENDPOINT_URL",
];

/// Checks `options`, and the variables that stand in for them, for a store with this URL scheme.
pub(crate) fn check_storage_options(
    scheme: &str,
    options: Option<&HashMap<String, String>>,
) -> Result<()> {
    let is_s3 = scheme.starts_with("s3");
    for (key, value) in options.into_iter().flatten() {
        check("storage option", key, value, is_s3)?;
    }
    for name in S3_VARIABLES.iter().filter(|_| is_s3) {
        let is_replaced = options.into_iter().flatten().any(|(key, _)| {
            key.eq_ignore_ascii_case(name) || key.eq_ignore_ascii_case(&name["AWS_".len()..])
        });
        if !is_replaced && let Ok(value) = std::env::var(name) {
            check("environment variable", name, &value, is_s3)?;
        }
    }
    Ok(())
}

fn check(kind: &str, key: &str, value: &str, is_s3: bool) -> Result<()> {
    let folded = key.to_ascii_lowercase();
    let ends_in = |ends: &[&str]| ends.iter().any(|end| folded.ends_with(end));
    if !ends_in(&DOCUMENTS) && value.contains(char::is_control) {
        return plan_err!("{kind} {key} has a line break or another control character in it");
    }
    if !is_s3 {
        return Ok(());
    }
    let fits_url = |c: char| c.is_ascii_graphic() && !"\"<>\\^`{|}".contains(c);
    if ends_in(&["region"]) && !value.chars().all(fits_url) {
        return plan_err!("{kind} {key} is not the name of a region");
    }
    let is_endpoint = matches!(
        folded.strip_prefix("aws_").unwrap_or(&folded),
        "endpoint" | "endpoint_url"
    );
    let is_url =
        || value.chars().all(fits_url) && Url::parse(value).is_ok_and(|url| url.has_host());
    if is_endpoint && !value.is_empty() && !is_url() {
        return plan_err!("{kind} {key} must be a URL, such as https://host:9000");
    }
    Ok(())
}
