//! Parses the value of `--store`, and makes a client for the folder or the S3 prefix that it names.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path as ObjectPath;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use weirgate_api::Error;

use crate::Result;

/// The S3 client retries only briefly. Weirgate's callers retry by themselves, and report the error meanwhile.
const S3_MAX_RETRIES: usize = 2;
const S3_RETRY_TIMEOUT: Duration = Duration::from_secs(10);
/// The S3 client's own timeout is long, because the store gives each call a timeout that suits its size.
const S3_REQUEST_TIMEOUT: &str = "10m";

/// Where a store is.
#[derive(Clone, Debug)]
pub enum Location {
    /// Holds the folder's absolute path.
    Folder(PathBuf),
    S3 {
        bucket: String,
        prefix: String,
    },
}

fn is_bucket_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || Error::invalid("give the path of a folder, or s3://BUCKET/PREFIX");
        let Some((scheme, rest)) = text.split_once("://") else {
            let is_mistyped_url = text.to_lowercase().starts_with("s3:");
            if is_mistyped_url {
                return Err(invalid());
            }
            return Self::folder(text.into()).ok_or_else(invalid);
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if scheme != "s3" || !is_bucket_name(bucket) {
            return Err(invalid());
        }
        let prefix = ObjectPath::parse(prefix).map_err(|_| invalid())?;
        Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.into() })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::S3 { bucket, prefix } => f.write_str(format!("s3://{bucket}/{prefix}").trim_end_matches('/')),
        }
    }
}

impl Location {
    /// Returns the location of a folder, which need not exist yet. Returns `None` if the path cannot be made absolute.
    ///
    /// As much of the path as exists is resolved, because `object_store` does not allow `..` in a path.
    pub fn folder(path: PathBuf) -> Option<Self> {
        let path = std::path::absolute(path).ok()?;
        let (existing, resolved) = path.ancestors().find_map(|part| Some((part, part.canonicalize().ok()?)))?;
        let missing = path.strip_prefix(existing).ok()?;
        Some(Self::Folder(resolved.components().chain(missing.components()).collect()))
    }

    /// Returns a client for this location, and the path of the store's root within that client.
    pub(super) fn connect(&self) -> Result<(Arc<dyn ObjectStore>, ObjectPath)> {
        match self {
            Self::Folder(path) => {
                let root = ObjectPath::from_absolute_path(path).map_err(|error| self.unusable(error))?;
                Ok((Arc::new(LocalFileSystem::new().with_fsync(true)), root))
            }
            Self::S3 { bucket, prefix } => {
                let root = ObjectPath::parse(prefix).map_err(|error| self.unusable(error))?;
                Ok((Arc::new(self.s3_client(bucket)?), root))
            }
        }
    }

    /// Makes a client for `bucket`. Its address and its keys come from the `AWS_` environment variables.
    fn s3_client(&self, bucket: &str) -> Result<AmazonS3> {
        #[allow(deprecated, reason = "the other provider is a large C library, and slow to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let retry =
            RetryConfig { max_retries: S3_MAX_RETRIES, retry_timeout: S3_RETRY_TIMEOUT, ..RetryConfig::default() };
        // Not every S3 server has the call for a bulk delete, and weirgate deletes files one at a time anyway.
        let mut s3 =
            AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).with_disable_bulk_delete(true);

        let has_profile = std::env::var_os("AWS_PROFILE").is_some_and(|profile| !profile.is_empty());
        if has_profile && s3.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_none() {
            let advice = r#"give its keys with: eval "$(aws configure export-credentials --format env)", or unset it"#;
            return Err(self.unusable(format_args!("AWS_PROFILE is set, but weirgate reads no profiles; {advice}")));
        }
        s3 = s3.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), S3_REQUEST_TIMEOUT);

        for key in [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint] {
            let Some(endpoint) = s3.get_config_value(&key) else { continue };
            match reqwest::Url::parse(&endpoint) {
                Ok(url) if url.scheme() == "https" => {}
                Ok(url) if url.scheme() == "http" => s3 = s3.with_allow_http(true),
                _ => return Err(self.unusable("AWS_ENDPOINT_URL must be such as https://HOST:PORT")),
            }
        }
        s3.build().map_err(|error| self.unusable(error))
    }

    /// Makes the error for a location that cannot be used.
    fn unusable(&self, cause: impl fmt::Display) -> Error {
        Error::invalid(format!("{self} cannot be a store: {cause}"))
    }
}
