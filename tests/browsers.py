"""Helpers for the tests that open pages in real browsers."""

MARKUP = "</script><img src=x onerror=alert(1)><!--<script>"
PHONE = {"width": 390, "height": 800}


def fail_on_problems(page, problems):
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))


def hover(page, chart, across, down_px):
    chart.scroll_into_view_if_needed()
    chart.hover(position={"x": chart.bounding_box()["width"] * across, "y": down_px})
    return page.locator("#tip").text_content()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return page.locator("#tip").text_content()


def is_on_a_phones_screen(locator):
    box = locator.bounding_box()
    return box["x"] >= 0 and box["x"] + box["width"] <= PHONE["width"]
