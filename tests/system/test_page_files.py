"""How the page's files are served, and llama-server's flags for them."""

import os
import re

import pytest

from support.server import ROOT, Server, bulkhead

SOURCES = ROOT / "tools/gateway/page"


def test_the_page_is_its_sources_and_needs_no_key(build_dir, tiny_model, tmp_path):
    (tmp_path / "ui.json").write_bytes(b'\xef\xbb\xbf{\r\n"theme": "dark"}\r\n')
    flags = ["--api-key", "k", "--api-prefix", "/x y", "--ui-config-file", tmp_path / "ui.json"]
    with Server("-m", tiny_model, *flags) as server:
        for source in SOURCES.iterdir():
            reply = server.get(f"/x%20y/ui/{source.name}")
            assert (reply.status, reply.body) == (200, source.read_bytes())
        page = server.get("/x%20y/")
        assert page.body == (SOURCES / "index.html").read_bytes()
        assert page.headers["Content-Type"] == "text/html; charset=utf-8"
        policy = page.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and not re.search(r"unsafe|\*|http", policy)
        moved = server.get("/x%20y")
        assert (moved.status, moved.headers["Location"]) == (302, "./x%20y/")
        assert server.get("/x%20y/", {"Host": "foreign.test"}).status == 403
        for path in ("/", "/x%20yz", "/x%20y/pool", "/x%20y/ui/settings", "/x%20y/ui/absent.js"):
            assert server.get(path).status == 401

        key = {"X-Api-Key": "k"}
        assert server.get("/x%20y/ui/settings", key).json() == {"theme": "dark"}
        props = server.get("/x%20y/props", key).json()
        assert (props["webui"], props["webui_settings"]) == (True, {"theme": "dark"})
        pool = server.get("/x%20y/pool", key)
        assert pool.json()["healthy"] and str(tiny_model.parent) not in pool.text


def test_the_page_can_be_turned_off(build_dir, tiny_model):
    with Server("-m", tiny_model, "--no-webui") as server:
        assert server.get("/").status == server.get("/ui/main.js").status == 404
        assert not server.get("/props").json()["webui"]


def test_a_folder_takes_its_place_and_nothing_else_is_served(build_dir, tiny_model, tmp_path):
    site = tmp_path / "site"
    (site / "more").mkdir(parents=True)
    (tmp_path / "site-secret").write_text("secret")
    (site / ".env").write_text("secret")
    (site / "out").symlink_to(tmp_path / "site-secret")
    (site / "health").write_text("not the route")
    (site / "index.html").write_text("mine")
    (site / "in.js").symlink_to("index.html")
    (site / "more/index.html").write_text("")
    (site / "large.wasm").write_bytes(large := os.urandom(3 << 20))
    os.mkfifo(site / "fifo")
    with Server("-m", tiny_model, "--path", "site", cwd=tmp_path) as server:
        assert server.get("/").text == server.get("/in.js?v=1").text == "mine"
        assert server.get("/in.js").headers["Content-Type"].startswith("text/javascript")
        assert server.get("/large.wasm").body == large
        assert server.request("HEAD", "/").headers["Content-Length"] == "4"
        assert server.get("/more").headers["Location"] == "./more/"
        assert server.get("/more/").status == 200
        assert server.get("/health").json() == {"status": "ok"}
        outside = ["/../site-secret", "/%2e%2e/site-secret", "/more/..%2f..%2fsite-secret", "/out"]
        for path in [*outside, "/.env", "/fifo", "/ui/main.js", "/" + "a" * 9000]:
            assert server.get(path).status == 404, path
        assert server.post("/index.html", {}).status == 404


@pytest.mark.parametrize(
    "flags, complaint",
    [
        (["--path", "absent"], "--path: cannot serve the folder absent"),
        (["--ui-config", "[1]"], "expected a JSON object"),
    ],
)
def test_a_mistake_stops_the_server(build_dir, tiny_model, tmp_path, flags, complaint):
    ended = bulkhead("serve", "-m", tiny_model, "--port", 0, "--socket", "s", *flags, cwd=tmp_path)
    assert ended.returncode == 1 and complaint in ended.stderr
