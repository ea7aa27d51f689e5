"""All that txcoord adds. Serve it with: gunicorn examples.flask_orders.app:app"""

from examples.flask_orders.shop import app, db
from participant_sdk import Participant, sql
from participant_sdk.integrations.wsgi import IdempotencyMiddleware, TransactionMiddleware

with app.app_context():
    orders = Participant("orders", sql.SQLAlchemy(db.engines[None]))
    billing = Participant("billing", sql.SQLAlchemy(db.engines["billing"]))
orders.start()
billing.start()

# This shop has one customer. Yours would return the user who is signed in.
app.wsgi_app = IdempotencyMiddleware(app.wsgi_app, orders.client, caller=lambda environ: "ida")
app.wsgi_app = TransactionMiddleware(app.wsgi_app, orders, atomic_requests=True)
