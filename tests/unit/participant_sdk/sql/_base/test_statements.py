import pytest

from participant_sdk.sql._base.statements import Syntax, read

POSTGRES = Syntax(is_mysql=False, backslash_escapes=False)
MYSQL = Syntax(is_mysql=True, backslash_escapes=True)


@pytest.mark.parametrize(
    ("syntax", "sql"),
    [
        (POSTGRES, " ;; Commit"),
        (POSTGRES, "-- note\rcommit"),
        (POSTGRES, "/* a /* nested */ note */ end"),
        (POSTGRES, r"select '\'; commit"),
        (POSTGRES, r"select e'\''; commit"),
        (POSTGRES, "select $a$ $b$ $a$; abort"),
        (POSTGRES, "select 1 as a$b$; commit; select 1 as c$b$"),
        (POSTGRES, 'select 1 as "\'"; rollback'),
        (POSTGRES, "select 1 as €$a$; commit; select 1 as €$a$"),
        (POSTGRES, "select $€$'$€$; commit"),
        (POSTGRES, "select e'a' -- note\n'\\''; commit"),
        (POSTGRES, "rollback to s; rollback"),
        (POSTGRES, "create function f() returns int begin atomic select 1; end; commit"),
        (POSTGRES, "create procedure p() begin atomic end; commit"),
        (POSTGRES, "prepare transaction 'as'"),
    ],
)
def test_an_ending_is_seen(syntax, sql):
    assert read(sql, syntax).refusal


@pytest.mark.parametrize(
    ("syntax", "sql"),
    [
        (POSTGRES, ""),
        (POSTGRES, "select 'it''s; commit', \"; commit\" -- ; commit"),
        (POSTGRES, "do $$ begin perform 1; end $$"),
        (POSTGRES, "select case when a then 1 end from commit_log"),
        (POSTGRES, "ROLLBACK WORK TO SAVEPOINT s"),
        (POSTGRES, "create function f() returns int begin atomic select 1; select 2; end"),
        (POSTGRES, "create table t (i int); truncate t"),
        (POSTGRES, "prepare transaction as select 1"),
        (POSTGRES, "set app.password = 'x'"),
    ],
)
def test_what_only_looks_like_an_ending_runs(syntax, sql):
    assert not read(sql, syntax).refusal


@pytest.mark.parametrize(
    ("sql", "tables"),
    [
        ("INSERT INTO `shop`.`old` (i) VALUES (1)", {"old"}),
        ("# note\ndelete from old", {"old"}),
        ("/*!50000 update old set i = 1 */", {"old"}),
        (r"select '\'; update old set i = 1'", set()),
        ("update numbers join old set n = i", set()),
        ("update old, numbers set n = i", set()),
        ("insert into numbers select * from old", {"numbers"}),
    ],
)
def test_only_a_table_that_is_certainly_written_is_a_target(sql, tables):
    assert read(sql, MYSQL).targets == tables
