//! `ExecSync`, keeping only the start of the output.
//!
//! A command may print 32 MiB, and the generated client would hold all of it, twice. So this call is made on the bare
//! channel, and its message is decoded as it arrives.

use std::io;

use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::{BodyExt, BodyStream, Full};
use mesolet_daemon::http::cause;
use prost::Message;
use tokio::io::{AsyncBufRead, AsyncReadExt};
use tokio_util::io::StreamReader;
use tonic::{Code, Response, Status};
use tower::ServiceExt;

use super::api::{Connection, v1};
use crate::{EXEC_OUTPUT_LIMIT, ExecOutput};

const URL: &str = "/runtime.v1.RuntimeService/ExecSync";
/// A field's number, and its wire type.
const STDOUT: (u64, u64) = (1, LENGTH_DELIMITED);
const STDERR: (u64, u64) = (2, LENGTH_DELIMITED);
const EXIT_CODE: (u64, u64) = (3, VARINT);
const VARINT: u64 = 0;
const LENGTH_DELIMITED: u64 = 2;

impl Connection {
    pub(super) async fn exec_sync(&self, request: v1::ExecSyncRequest) -> Result<Response<ExecOutput>, Status> {
        let unavailable = |error: &(dyn std::error::Error + 'static)| Status::unavailable(cause(&error));
        let message = request.encode_to_vec();
        let framed = Bytes::from([&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat());
        let request = http::Request::post(URL).header("content-type", "application/grpc").header("te", "trailers");
        let request = request.body(tonic::body::Body::new(Full::new(framed))).map_err(|error| unavailable(&error))?;
        let (head, body) = self.0.clone().oneshot(request).await.map_err(|error| unavailable(&error))?.into_parts();

        // An immediate error has its status in the headers, and any other response in the trailers.
        let mut status = Status::from_header_map(&head.headers);
        let data = BodyStream::new(body.map_err(io::Error::other)).map_ok(|frame| {
            if let Some(trailers) = frame.trailers_ref() {
                status = Status::from_header_map(trailers);
            }
            frame.into_data().unwrap_or_default()
        });
        let response = decode(StreamReader::new(data)).await;
        match status {
            Some(status) if status.code() != Code::Ok => Err(status),
            _ => response.map(Response::new).map_err(|error| unavailable(&error)),
        }
    }
}

/// Reads a body of one uncompressed message to its end.
async fn decode(mut body: impl AsyncBufRead + Unpin) -> io::Result<ExecOutput> {
    let (_compressed, length) = (body.read_u8().await?, body.read_u32().await?);
    let mut message = (&mut body).take(length.into());
    let (mut code, mut stdout, mut stderr) = (0, Vec::new(), Vec::new());
    while message.limit() > 0 {
        let key = varint(&mut message).await?;
        let field = (key >> 3, key & 7);
        let length = match field.1 {
            VARINT => {
                let value = varint(&mut message).await?;
                code = if field == EXIT_CODE { value as i32 } else { code };
                continue;
            }
            LENGTH_DELIMITED => varint(&mut message).await?,
            1 => 8,
            5 => 4,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        let mut value = (&mut message).take(length);
        if field == STDOUT || field == STDERR {
            let kept = if field == STDOUT { &mut stdout } else { &mut stderr };
            kept.clear();
            (&mut value).take(EXEC_OUTPUT_LIMIT as u64).read_to_end(kept).await?;
        }
        tokio::io::copy_buf(&mut value, &mut tokio::io::sink()).await?;
    }
    tokio::io::copy_buf(&mut body, &mut tokio::io::sink()).await?;
    Ok(ExecOutput { code, output: stdout.into_iter().chain(stderr).take(EXEC_OUTPUT_LIMIT).collect() })
}

async fn varint(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = from.read_u8().await?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_exit_code_is_read_after_any_output_and_a_truncated_response_is_an_error() {
        for (printed, exit_code) in [(0, 0), (3, -1), (1 << 20, 7)] {
            let response = v1::ExecSyncResponse { stdout: vec![b'o'; printed], stderr: vec![b'e'; printed], exit_code };
            let message = response.encode_to_vec();
            let body = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
            let mut expected = [response.stdout, response.stderr].concat();
            expected.truncate(EXEC_OUTPUT_LIMIT);
            let read = decode(&body[..]).await.unwrap();
            assert_eq!((read.code, read.output), (exit_code, expected));
            assert!(decode(&body[..body.len() / 2]).await.is_err());
        }
    }
}
