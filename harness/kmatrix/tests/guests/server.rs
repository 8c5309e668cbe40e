//! A web server on the loopback interface, for downloads and a registry's tokens.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

pub struct Request {
    pub path: String,
    pub authorization: Option<String>,
}

/// Returns its address. `answer` gives a body, or the status of a refusal. A path such as
/// `/moved/URL` is redirected there.
pub fn start(answer: impl Fn(&Request) -> Result<Vec<u8>, u16> + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let authorization = head.iter().find_map(|line| {
                let (name, value) = line.split_once(": ")?;
                (name.eq_ignore_ascii_case("authorization")).then(|| value.to_owned())
            });
            let request = Request {
                path: head[0].split(' ').nth(1).unwrap().into(),
                authorization,
            };
            let (mut status, body) =
                answer(&request).map_or_else(|own| (own, vec![]), |own| (200, own));
            let mut location = String::new();
            if let Some(url) = request.path.strip_prefix("/moved/") {
                (status, location) = (302, format!("Location: {url}\r\n"));
            }
            let length = body.len();
            let start = format!(
                "HTTP/1.1 {status} -\r\n{location}Content-Length: {length}\r\nConnection: close\r\n\r\n"
            );
            let _ = client.write_all(&[start.as_bytes(), &body].concat());
        }
    });
    address
}
