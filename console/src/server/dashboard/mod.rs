//! The dashboard's files, which are part of the binary. They are served as they are: there is no build step.

use axum::Router;
use axum::http::header;
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/ui/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/ui/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/ui/app.js", SCRIPT, include_str!("app.js")),
    ("/ui/dom.js", SCRIPT, include_str!("dom.js")),
    ("/ui/parts.js", SCRIPT, include_str!("parts.js")),
    ("/ui/overview.js", SCRIPT, include_str!("overview.js")),
    ("/ui/lists.js", SCRIPT, include_str!("lists.js")),
    ("/ui/detail.js", SCRIPT, include_str!("detail.js")),
];

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |routes, (path, kind, text)| {
        routes.route(path, get(move || async move { ([(header::CONTENT_TYPE, kind)], text) }))
    })
}
