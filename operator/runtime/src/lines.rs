//! Bodies that are read and written a line at a time, and so are never held whole.

use std::io;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use http::header::{CONTENT_TYPE, HeaderValue};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::Frame;
use kube::client::Body;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use crate::server::Response;

/// How many parts are sent in one chunk, if they are at hand.
const BATCH: usize = 64;

/// It ends in an error if the body has more than `limit` bytes.
pub fn read(body: Body, limit: usize) -> BoxStream<'static, io::Result<String>> {
    let bytes = BodyExt::map_err(Limited::new(body, limit), io::Error::other).into_data_stream();
    FramedRead::new(StreamReader::new(bytes), LinesCodec::new()).map(|line| line.map_err(io::Error::other)).boxed()
}

/// An error breaks the connection, so that no caller takes a part of the reply for all of it.
pub fn reply(content_type: &'static str, parts: impl Stream<Item = io::Result<String>> + Send + 'static) -> Response {
    let frames = parts.ready_chunks(BATCH).map(|parts| {
        let text = parts.into_iter().collect::<io::Result<String>>();
        text.map(|text| Frame::data(Bytes::from(text)))
    });
    let mut response = Response::new(StreamBody::new(frames).boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Another server's status, content type and body. It breaks off after `limit` bytes.
pub fn relay(reply: http::Response<Body>, limit: usize) -> Response {
    let (head, body) = reply.into_parts();
    let mut response = Response::new(BodyExt::map_err(Limited::new(body, limit), io::Error::other).boxed_unsync());
    *response.status_mut() = head.status;
    response.headers_mut().extend(head.headers.get(CONTENT_TYPE).map(|value| (CONTENT_TYPE, value.clone())));
    response
}
