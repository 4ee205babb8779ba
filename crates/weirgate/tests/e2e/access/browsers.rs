use super::*;

#[test]
fn a_page_of_another_site_cannot_drive_the_server() {
    let mut site = Site::without_server();
    site.flags += " --allow-host queue.test";
    let site = site.serving();
    let address = site.address.as_ref().unwrap();
    let (host, origin) = (format!("Host: {address}"), format!("Origin: http://{address}"));
    let write = |headers: &[&str]| http_with(address, "POST /v1/streams/s/records", headers, "{}\n").0;
    let refused: [&[&str]; 9] = [
        &[&host, "Origin: http://other.test"],
        &[&host, "Origin: null"],
        &[&host, &format!("{origin}0")],
        &[&host, "Origin: http://other.test", "Sec-Fetch-Site: cross-site"],
        &[&host, "Sec-Fetch-Site: same-site"],
        &["Host: other.test:7420", "Origin: http://other.test:7420"],
        &["Host: other.test:7420", "Sec-Fetch-Site: same-origin"],
        &["Host: 127.0.0.1.other.test"],
        &["Host: localhost.other.test"],
    ];
    assert_eq!(refused.map(write), [403; 9]);
    let as_grpc = ["Host: other.test", "Content-Type: application/grpc"];
    http_with(address, "POST /weirgate.v1.Streams/CreateStream", &as_grpc, b"\0\0\0\0\x03\x0a\x01s");
    assert_eq!(site.run("stream list --format json").ok().stdout, "");

    let taken: [&[&str]; 6] = [
        &[&host],
        &[&host, &origin],
        &["Host: localhost:1", "Origin: http://localhost:1", "Sec-Fetch-Site: same-origin"],
        &["Host: [::1]:7420"],
        &["Host: Queue.test"],
        &[&host, "Origin: https://proxy.test", "Sec-Fetch-Site: same-origin"],
    ];
    assert_eq!(taken.map(write), [200; 6]);
    assert_eq!(
        http_with(address, "GET /", &[&host, "Sec-Fetch-Site: cross-site"], "").0,
        200,
        "a link opens the console"
    );
}

#[test]
fn an_insecure_server_takes_any_host_except_from_a_page() {
    let mut site = Site::without_server();
    site.flags += " --insecure";
    let site = site.serving();
    let write =
        |headers: &[&str]| http_with(site.address.as_ref().unwrap(), "POST /v1/streams/s/records", headers, "{}\n").0;
    assert_eq!([write(&["Host: other.test"]), write(&["Host: other.test", "Origin: http://other.test"])], [200, 403]);
}
