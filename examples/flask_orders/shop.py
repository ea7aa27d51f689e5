"""The application as it was."""

import os

from flask import Flask, abort, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import make_url


def url(variable: str):
    return make_url(os.environ[variable]).set(drivername="postgresql+psycopg")


app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = url("ORDERS_URL")
app.config["SQLALCHEMY_BINDS"] = {"billing": url("BILLING_URL")}
db = SQLAlchemy(app)


class Order(db.Model):
    __tablename__ = "orders"
    id = db.Column(db.Integer, primary_key=True)
    reference = db.Column(db.Text)
    cents = db.Column(db.Integer)


class Invoice(db.Model):
    __bind_key__ = "billing"
    __tablename__ = "invoices"
    id = db.Column(db.Integer, primary_key=True)
    reference = db.Column(db.Text)
    cents = db.Column(db.Integer)


@app.post("/orders")
def place_order():
    fields = {"reference": request.json["reference"], "cents": request.json["cents"]}
    db.session.add_all([order := Order(**fields), Invoice(**fields)])
    db.session.commit()
    if order.cents > 100_000:
        return {"error": "over the credit limit"}, 402
    return {"id": order.id}, 201


@app.get("/orders/<reference>")
def show_order(reference: str):
    order = db.session.scalar(db.select(Order).filter_by(reference=reference)) or abort(404)
    return {"id": order.id, "cents": order.cents}


@app.get("/ping")
def ping():
    return {}
