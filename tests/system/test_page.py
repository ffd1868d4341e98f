"""The web page in a real browser: against a real server, and against a broker that the test plays,
where it matters what is shown between two tokens."""

import json
import os
import shutil
import signal
import socket

import pytest

from support.browser import SHIFT, Browser, Tab
from support.gateway import Gateway, event, finish, start
from support.server import Server
from support.supervision import worker_when
from support.vision import make_picture, make_vision_model, picture_file

pytestmark = pytest.mark.slow

KEY = "open sesame"
REPLY = ".assistant .text"
DONE = ".assistant[aria-busy=false]:last-child .facts"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium")
    if not program:
        pytest.skip("chromium is not installed")
    running = Browser(program, tmp_path_factory.mktemp("chromium"))
    yield running
    running.close()


@pytest.fixture
def tab(browser):
    tab = Tab(browser)
    yield tab
    complaints = tab.complaints()
    tab.close()
    assert complaints == []


@pytest.fixture(scope="module")
def server(build_dir, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model, projector = make_vision_model(folder)
    preset = folder / "preset.ini"
    preset.write_text(
        f"[plain]\nmodel = {tiny_model}\n[seeing]\nmodel = {model}\nmmproj = {projector}\n"
    )
    settings = {"max_tokens": 12, "custom": {"ignore_eos": True}, "systemMessage": "Be brief. " * 9}
    flags = ["--models-preset", preset, "--no-models-autoload", "-t", 1, "-c", 4096]
    flags += ["--api-key", KEY, "--api-prefix", "/a/b", "--ui-config", json.dumps(settings)]
    with Server(*flags) as running:
        yield running


def say(tab, text):
    tab.type(text)
    tab.press("Enter")


@pytest.fixture
def page(tab, server):
    tab.open(server.url + "/a/b")
    tab.see("#key", "needs an API key")
    say(tab, KEY)
    tab.see("#welcome h2", "plain")
    return tab


class Played(Gateway):
    """Answers the page's polls by itself."""

    def __init__(self, status):
        super().__init__(serves_page=True, page_settings={})
        self.status = status
        self.unread = []

    def pump(self):
        while self.router.poll(0):
            message = self.receive(None)
            if message.envelope["type"] == "status":
                self.send(message, "output", self.status, last=True)
            elif message.envelope["type"] != "credit":
                self.unread.append(message)

    def take(self, tab, type="request"):
        message = tab.wait(lambda: self.unread and self.unread.pop(0), f"a {type}")
        assert message.envelope["type"] == type
        return message

    def answer(self, tab, text):
        """Returns the texts of the request's messages."""
        request = self.take(tab)
        self.output(request, start(), event("text", text), finish(), last=True)
        tab.see(DONE, "4 tokens")
        return [message["content"] for message in request.body["messages"]]


@pytest.fixture
def played(tab, server):
    with Played(server.status()) as gateway:
        tab.meanwhile = gateway.pump
        tab.open(gateway.url)
        tab.see("#welcome h2", "plain")
        yield gateway


def test_a_chat_needs_the_key_and_nothing_from_elsewhere(tab, server):
    tab.open(server.url + "/a/b")
    tab.see("#key", "needs an API key")
    say(tab, "wrong")
    tab.see("#key .error", "did not accept")
    say(tab, KEY)
    tab.see("#health", "ready")
    say(tab, "Hello")
    assert "plain · 12 tokens" in tab.see(DONE, "tokens/s")
    say(tab, "Again")
    tab.wait(lambda: len(tab.texts(".assistant[aria-busy=false]")) == 2)
    assert int(tab.see(DONE, "cached").partition(" cached")[0].split()[-1]) >= 32

    before = tab.texts("article")
    tab.open()
    tab.wait(lambda: tab.texts("article") == before, "the conversation, after a reload")
    assert [url for url in tab.requested() if not url.startswith(server.url + "/a/b")] == []


def test_a_picture_reaches_the_model_that_is_chosen(page, tmp_path):
    assert page.texts("#attach") == []
    page.evaluate("model.value = 'seeing'; model.dispatchEvent(new Event('change'))")
    (tmp_path / "a.png").write_bytes(picture_file(make_picture(280, 280)))
    (tmp_path / "b.txt").write_text("no picture")
    page.choose_files("#files", tmp_path / "a.png", tmp_path / "b.txt")
    page.see("#notice", "b.txt cannot be read")
    say(page, "What is this?")
    facts = page.see(DONE, "seeing · 12 tokens")
    assert page.each(".user img", "node.naturalWidth") == [280]

    page.click("#new-chat")
    page.see("#welcome", "seeing")
    say(page, "What is this?")
    sizes = [int(text.split("prompt of ")[1].split()[0]) for text in (facts, page.see(DONE, "12"))]
    assert sizes[0] - sizes[1] >= 100  # a token for each 28 by 28 pixels


def test_a_request_outlasts_a_restart_and_the_pool_says_why(page, server):
    page.click("#open-settings")
    page.evaluate("document.forms[1].elements.max_tokens.value = 300")
    page.click("#settings .primary")
    victim = worker_when(server, state="ready")
    os.kill(victim["pid"], signal.SIGSTOP)
    page.click("nav a[href='#pool']")
    page.see("#workers", "stalled")
    page.click("nav a[href='#chat']")
    say(page, "Go on")
    page.see(".progress", "Waiting for the model")
    os.kill(victim["pid"], signal.SIGKILL)
    page.see(DONE, "300 tokens")

    page.click("nav a[href='#pool']")
    assert f"{victim['pid']}, plain on CPU" in page.see("#exits", "SIGKILL")
    assert str(worker_when(server, state="ready")["pid"]) in page.see("#workers")
    page.see("#figures", "Restarts\n1")
    page.wait(lambda: any(page.each("path.restart", "node.getAttribute('d')")), "a restart's mark")
    page.wait(lambda: any(page.each("#plots :first-child .series-0", "node.getBBox?.().height")))


def test_a_reply_is_shown_as_it_comes_and_can_be_stopped(tab, played):
    say(tab, "Why?")
    request = played.take(tab)
    played.output(request, start(), event("progress", total=1000, cached=64, processed=400, ms=9))
    tab.see(".progress", "400 of 1,000 tokens, 64 cached")
    assert tab.each("progress", "node.position") == [0.4]

    played.output(request, event("reasoning", "Let me *think*."))
    tab.see("summary", "Reasoning…")
    assert tab.texts("details .markdown") == tab.texts(".progress") == []
    tab.click("summary")
    tab.see("details em", "think")

    played.output(request, event("text", "First.\n\n```python\nif x: # <b>"))
    tab.see("pre .comment", "# <b>")
    tab.evaluate(f"document.querySelector('{REPLY} p').kept = true")
    played.output(request, event("text", "\n```\nLast"))
    tab.see(f"{REPLY} p", "Last")
    assert tab.each(f"{REPLY} p", "!!node.kept") == [True, False]

    tab.press("Escape")
    assert played.take(tab, "cancel").envelope["id"] == request.envelope["id"]
    assert "stopped" in tab.see(DONE) and "Last" in tab.see(REPLY)


def test_editing_and_regenerating_keep_the_other_versions(tab, played):
    say(tab, "one")
    played.answer(tab, "1")
    say(tab, "two")
    assert played.answer(tab, "2") == ["one", "1", "two"]
    tab.click("[title=Regenerate]")
    assert played.answer(tab, "II") == ["one", "1", "two"]
    tab.click("article:first-child [title=Edit]")
    tab.see("article form")
    say(tab, " more")
    assert played.answer(tab, "new") == ["one more"]

    tab.click("[title='Previous version']")
    tab.wait(lambda: tab.texts(f".bubble, {REPLY}") == ["one", "1", "two", "II"])
    tab.click("[title='Previous version']")
    tab.see(REPLY, "2")

    tab.click("#new-chat")
    tab.see("#welcome")
    tab.click("#history li > :first-child")
    tab.see(REPLY, "2")
    tab.click("#history li .icon")
    tab.wait(lambda: not tab.texts("#history li, article"), "the conversation to be deleted")


def test_an_error_is_shown_and_what_came_before_it_stays(tab, played):
    say(tab, "one")
    request = played.take(tab)
    played.output(request, start(), event("text", "so far"))
    tab.see(REPLY, "so far")
    played.send(request, "error", code="crashed", message="it ended <i>a worker</i>")
    tab.see(".assistant .error", "it ended <i>a worker</i>")
    assert tab.see(REPLY) == "so far" and tab.texts("#send")


def test_a_keyboard_and_a_phone_are_enough(tab, played):
    tab.resize(360, 640)
    tab.type("a")
    tab.press("Enter", SHIFT)
    say(tab, "b" * 300)
    wide = "| " + "cell | " * 30 + "\n|" + "-|" * 30 + "\n\n```\n" + "x" * 500
    assert played.answer(tab, wide) == ["a\n" + "b" * 300]
    name = "(node.ariaLabel || node.title || node.innerText)"
    assert all(tab.each("button, select, textarea, a", name))

    def reach(wanted):
        for _ in range(20):
            tab.press("Tab", SHIFT)
            if tab.each(":focus", name) == [wanted]:
                return tab.press("Enter")
        raise AssertionError(f"Tab does not reach {wanted}")

    def fits():
        return not any(tab.each("html, main, #scroller", "node.scrollWidth > node.clientWidth"))

    assert fits()
    reach("Regenerate")
    played.answer(tab, "again")
    reach("Conversations")
    tab.see("#history li", "bbb")
    reach("Pool")
    tab.see("#workers", "plain")
    assert fits()


def test_the_theme_follows_the_system_unless_it_is_set(tab, played):
    def is_dark():
        colour = tab.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0]) < 128

    tab.prefer("dark")
    assert is_dark()
    tab.prefer("light")
    assert not is_dark()
    tab.click("#open-settings")
    tab.evaluate("document.forms[1].elements.theme.value = 'dark'")
    tab.click("#settings .primary")
    tab.open()
    tab.wait(is_dark)


def test_hostile_output_is_only_ever_text(tab, played):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        there = f"http://127.0.0.1:{trap.getsockname()[1]}/x"
        markup = [
            "<script>window.taken = 1</script>",
            '<img src=x onerror="window.taken = 1">',
            "<svg onload=window.taken=1><style>body{display:none}</style>",
            "[a](javascript:window.taken=1) [b](JaVaScRiPt:window.taken=1) [c](data:text/html,x)",
            "[d](/props) [e](&#106;avascript:x) <javascript:window.taken=1>",
        ]
        others = [
            f"<iframe src={there} ></iframe> <link rel=prefetch href={there} >",
            f'![picture]({there}) [quoted]({there}"onmouseover="window.taken=1)',
            '```"><img/src=x>\n</code></pre><img src=x>\n```',
            r"$\href{javascript:window.taken=1}{a}$ $\constructor$",
            "| <b>a</b> |\n|-|\n| <form><input autofocus onfocus=window.taken=1> |",
        ]
        say(tab, markup[1])
        played.answer(tab, "\n\n".join(markup + others))
        assert tab.texts(f"{REPLY} > p")[: len(markup)] == markup
        assert tab.see(".bubble") == tab.see("#history li span") == markup[1]
        ours = "p a figure figcaption span button svg path pre code div table thead tbody tr th td"
        assert set(tab.each(f"{REPLY} *", "node.localName")) <= set(ours.split())
        names = sum(tab.each(f"{REPLY} *", "node.getAttributeNames()"), [])
        assert not [name for name in names if name.startswith(("on", "src", "style"))]
        assert {url[: len(there)] for url in tab.each(f"{REPLY} a", "node.href")} == {there}
        assert tab.evaluate("window.taken") is None
        assert all(url.startswith(played.url) for url in tab.requested())
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


def test_the_policy_would_stop_a_mistake_of_ours(browser, server):
    tab = Tab(browser)
    tab.open(server.url + "/a/b/")
    with pytest.raises(AssertionError, match="TrustedHTML"):
        tab.evaluate("document.body.innerHTML = '<b>'")
    tab.close()


@pytest.fixture(scope="module")
def render(browser, server):
    """Markdown to HTML, without the attributes that every block has."""
    tab = Tab(browser)
    tab.open(server.url + "/a/b/")
    program = """async (pieces) => {
        const {showMarkdown} = await import('./ui/markdown.js');
        const box = document.createElement('div');
        for (const text of pieces) showMarkdown(box, text);
        box.querySelectorAll('button').forEach((node) => node.remove());
        for (const node of box.querySelectorAll('*'))
            for (const name of ['dir', 'tabindex', 'title', 'target', 'rel'])
                node.removeAttribute(name);
        return box.innerHTML;
    }"""
    yield lambda *pieces: tab.evaluate(f"({program})({json.dumps(pieces)})")
    tab.close()


CODE = (
    '<figure class="code"><figcaption><span>{}</span></figcaption>'
    "<pre><code>{}</code></pre></figure>"
)
MARKDOWN = {
    "$5 to $6, $A/$B, \\(\\odd_a * b_\\)": '<p>$5 to $6, $A/$B, <span class="latex">'
    "\\(\\odd_a * b_\\)</span></p>",
    "$x_1^{1.5}$": "<p><math><mrow><msubsup><mi>x</mi><mn>1</mn><mrow><mn>1.5</mn></mrow></msubsup>"
    "</mrow></math></p>",
    "a\n\\[\n- \\frac12\n\\]": '<p>a</p><p><math display="block"><mrow><mo stretchy="false">−</mo>'
    "<mfrac><mn>1</mn><mn>2</mn></mfrac></mrow></math></p>",
    "a\nb\r\n\r\n# c *d*\n---": "<p>a<br>b</p><h3>c <em>d</em></h3><hr>",
    "***a*** ~~b~~": "<p><em><strong>a</strong></em> <del>b</del></p>",
    "**b *c***": "<p><strong>b <em>c</em></strong></p>",
    "2 * 3 * 4, a_b_c, \\*x\\*, **open": "<p>2 * 3 * 4, a_b_c, *x*, **open</p>",
    "中**「文」**字 __init__": "<p>中<strong>「文」</strong>字 <strong>init</strong></p>",
    "`` a`*b* `` `c": "<p><code>a`*b*</code> `c</p>",
    "[*a*](https://a.test/b_(c)) x[0]": '<p><a href="https://a.test/b_(c)"><em>a</em></a> x[0]</p>',
    "(http://a.test/b_c).": '<p>(<a href="http://a.test/b_c">http://a.test/b_c</a>).</p>',
    "> a\n> - b\n\nc": "<blockquote><p>a</p><ul><li><p>b</p></li></ul></blockquote><p>c</p>",
    "x:\n3. a\n  - [x] b\n\n4. c\nd": '<p>x:</p><ol start="3"><li><p>a</p>'
    "<ul><li><p>☑ b</p></li></ul></li><li><p>c<br>d</p></li></ol>",
    "- a\n  ```\n  b\n\n   c\n  ```": "<ul><li><p>a</p>"
    + CODE.format("", "b\n\n c")
    + "</li></ul>",
    "````md\n```\n*a*\n````": CODE.format("md", "```\n*a*"),
    "```c\nif (1) // 'a": CODE.format(
        "c",
        '<span class="word">if</span> (<span class="number">1</span>) '
        '<span class="comment">// \'a</span>',
    ),
    "a|b\n-|-:\n`x\\|y`|1<br>2": '<div class="table"><table><thead><tr><th>a</th>'
    '<th class="right">b</th></tr></thead><tbody><tr><td><code>x|y</code></td>'
    '<td class="right">1<br>2</td></tr></tbody></table></div>',
}


@pytest.mark.parametrize("text", MARKDOWN)
def test_markdown_is_the_same_whole_and_streamed(render, text):
    assert render(text) == MARKDOWN[text]
    assert render(*(text[:size] for size in range(len(text) + 1))) == MARKDOWN[text]


PIECES = ["> ", "- ", "*a ", "*", "[", "[a](", "`` ` ", " ", "|", "~~a **b ", "http://a.", "a\n"]
PIECES += ["\\(", "$a ", "\\[\n", "$$" + "{" * 3000 + "$$"]


@pytest.mark.parametrize("piece", PIECES, ids=range(len(PIECES)))
def test_no_text_overflows_the_stack_or_takes_for_ever(render, piece):
    assert "end" in render(piece * (100_000 // len(piece)) + "end")[-400:]
