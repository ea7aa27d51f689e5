import asyncpg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from txcoord.storage.database_url import describe_error, without_password


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://ida:secret@db/shop", "postgresql://ida:***@db/shop"),
        ("mysql+asyncmy://ida:secret@db:3306/shop", "mysql+asyncmy://ida:***@db:3306/shop"),
        ("postgresql://ida:secret@a:1,[::1]:2/shop", "postgresql://ida:***@a:1,[::1]:2/shop"),
        ("postgresql://ida:p@s/s?w#o:rd@db/shop", "postgresql://ida:***@db/shop"),
        ("postgresql://ida@corp:secret@db/shop", "postgresql://ida@corp:***@db/shop"),
        ("postgresql://db?password=a&b c&user=ida", "postgresql://db?password=***&user=ida"),
        ("postgresql://db?user=ida&SSLPassword=x", "postgresql://db?user=ida&SSLPassword=***"),
        ("postgresql://db?pass%77ord=secret", "postgresql://db?pass%77ord=***"),
        ("postgresql://db:5432/shop?password=se@cret", "postgresql://db:***"),
        ("host=db password = 'se cret'", "host=db password = ***"),
        ("ida:secret@db/shop", "ida:***@db/shop"),
        (" postgresql://ida:se\ncret@db/\x1b\n", "postgresql://ida:***@db/?"),
        ("postgresql://ida@a:1,b:2/shop?passfile=/p", "postgresql://ida@a:1,b:2/shop?passfile=/p"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert without_password(url) == shown


@given(st.text(), st.text())
def test_no_character_in_a_password_lets_part_of_it_show(before, after):
    url = f"postgresql://ida:{before}Xyzzy{after}@db/shop"
    assert "Xyzzy" not in without_password(url)
    assert "Xyzzy" not in describe_error(ValueError(f"Cannot read {url}"), url)


async def test_the_piece_that_a_driver_mistakes_for_a_port_is_hidden():
    url = "postgresql://127.0.0.1:Xyzzy/plugh@127.0.0.1/shop"
    with pytest.raises(ValueError, match="Xyzzy") as caught:
        await asyncpg.connect(url)
    assert "Xyzzy" not in describe_error(caught.value, url)


def test_a_decoded_password_is_hidden_and_other_words_are_kept():
    assert describe_error("bad: é/1", "mysql://u:%C3%A9%2F1@db") == "bad: ***"
    assert describe_error("database is down", "mysql://u:a@db") == "database is down"
    assert describe_error(TimeoutError(), "mysql://db") == "TimeoutError"
